#include "sharding/pool.hpp"

#include <algorithm>
#include <utility>

namespace shardwise {

Pool::Pool(Device& device, MemorySource source, const PoolShape& shape)
    : device_(device),
      source_(std::move(source)),
      needs_(shape.needs),
      ranked_(shape.ranked()),
      is_permanent_(shape.is_permanent()),
      initial_slots_(shape.slots),
      slot_of_(needs_.size()) {
  add(shape.sizes());
  if (!is_permanent_) return;
  for (size_t unit = 0; unit < needs_.size(); ++unit) slot_of_[unit] = &slots_[unit];
}

void Pool::add(const std::vector<size_t>& sizes) {
  std::vector<Buffer> shapes(sizes.size());
  for (size_t i = 0; i < sizes.size(); ++i) shapes[i].count = sizes[i];
  const Arena& arena = memory_.emplace_back(source_, shapes);
  for (size_t i = 0; i < sizes.size(); ++i) {
    slots_.push_back({static_cast<std::byte*>(arena[i].data), sizes[i],
                      sizes[i] > 0 ? device_.make_event() : nullptr});
  }
}

bool Pool::try_take(size_t unit, const Filter& accepts) {
  if (of(unit) != nullptr) return true;
  // The slot that was given back last is probably still being worked on.
  const auto cost = [&](const Slot& s) {
    return std::pair(initial_slots_ > 1 && &s == latest_, s.bytes);
  };
  Slot* best = nullptr;
  for (Slot& slot : slots_) {
    if (slot.taken || slot.bytes < needs_[unit] || slot.least > needs_[unit]) continue;
    if (best != nullptr && cost(*best) <= cost(slot)) continue;
    if (!accepts || accepts(slot)) best = &slot;
  }
  if (best == nullptr) return false;
  best->taken = true;
  slot_of_[unit] = best;
  return true;
}

Pool::Slot& Pool::take(size_t unit, const Filter& accepts) {
  if (try_take(unit, accepts)) return *of(unit);
  Slot& added = grow(unit, needs_[unit]);
  // If a small unit could take it, this one would add another, and so on without end.
  added.least = added.bytes / 2;
  return added;
}

Pool::Slot& Pool::take_in_rotation(size_t unit) {
  if (try_take(unit)) return *of(unit);
  const size_t next = slots_.size() < ranked_.size() ? ranked_[slots_.size()] : 0;
  return grow(unit, std::max(needs_[unit], next));
}

void Pool::widen(size_t slots) {
  while (slots_.size() < std::min(slots, ranked_.size())) add({ranked_[slots_.size()]});
}

Pool::Slot& Pool::grow(size_t unit, size_t bytes) {
  add({bytes});
  slots_.back().taken = true;
  slot_of_[unit] = &slots_.back();
  return slots_.back();
}

void Pool::give_back(size_t unit) {
  if (is_permanent_ || of(unit) == nullptr) return;
  of(unit)->taken = false;
  latest_ = std::exchange(slot_of_[unit], nullptr);
}

void Pool::clear() {
  latest_ = nullptr;
  slots_.clear();
  memory_.clear();
}

void Pool::vacate() {
  for (Slot& slot : slots_) slot.data = nullptr;
  memory_.clear();
}

std::byte* Pool::memory_of(Slot& slot) {
  if (slot.data == nullptr) {
    const std::vector<Buffer> shapes = {{.count = slot.bytes}};
    slot.data = static_cast<std::byte*>(memory_.emplace_back(source_, shapes)[0].data);
  }
  return slot.data;
}

void Pool::record_all(Stream stream) {
  for (const Slot& slot : slots_) {
    if (slot.free) slot.free->record(stream);
  }
}

size_t Pool::bytes() const {
  size_t total = 0;
  for (const Slot& slot : slots_) total += aligned_bytes({.count = slot.bytes});
  return total;
}

}  // namespace shardwise
