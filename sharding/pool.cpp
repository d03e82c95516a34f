#include "sharding/pool.hpp"

#include <utility>

namespace shardwise {

Pool::Pool(Device& device, Source source, const PoolShape& shape)
    : device_(device),
      source_(std::move(source)),
      needs_(shape.needs),
      ranked_(shape.ranked()),
      is_permanent_(shape.is_permanent()),
      first_spaces_(shape.spaces),
      space_of_(needs_.size()) {
  add(shape.sizes());
  for (size_t unit = 0; is_permanent_ && unit < needs_.size(); ++unit) {
    space_of_[unit] = &spaces_[unit];
  }
}

void Pool::add(const std::vector<size_t>& sizes) {
  const Arena& arena = memory_.emplace_back(source_, sizes.size(), [&](size_t i) {
    return Buffer{nullptr, sizes[i]};
  });
  for (size_t i = 0; i < sizes.size(); ++i) {
    spaces_.push_back({static_cast<std::byte*>(arena[i].data), sizes[i],
                       sizes[i] > 0 ? device_.make_event() : nullptr});
  }
}

bool Pool::try_take(size_t unit, const Filter& accepts) {
  if (of(unit) != nullptr) return true;
  // The space that was given back last is probably still being worked on.
  const auto cost = [&](const Space& s) {
    return std::pair(first_spaces_ > 1 && &s == latest_, s.bytes);
  };
  Space* best = nullptr;
  for (Space& space : spaces_) {
    if (space.taken || space.bytes < needs_[unit] || space.least > needs_[unit]) continue;
    if (best != nullptr && cost(*best) <= cost(space)) continue;
    if (!accepts || accepts(space)) best = &space;
  }
  if (best == nullptr) return false;
  best->taken = true;
  space_of_[unit] = best;
  return true;
}

Pool::Space& Pool::take(size_t unit, const Filter& accepts) {
  if (try_take(unit, accepts)) return *of(unit);
  Space& added = grow(unit, needs_[unit]);
  // If a small unit could take it, this one would add another, and so on without end.
  added.least = added.bytes / 2;
  return added;
}

Pool::Space& Pool::take_in_rotation(size_t unit, size_t spare) {
  if (of(unit) != nullptr) return *of(unit);
  const bool may_add = spaces_.size() < ranked_.size();
  const size_t idle =
      std::count_if(spaces_.begin(), spaces_.end(), [](const Space& s) { return !s.taken; });
  if ((idle > spare || !may_add) && try_take(unit)) return *of(unit);
  return grow(unit, std::max(needs_[unit], may_add ? ranked_[spaces_.size()] : 0));
}

Pool::Space& Pool::grow(size_t unit, size_t bytes) {
  add({bytes});
  spaces_.back().taken = true;
  return *(space_of_[unit] = &spaces_.back());
}

void Pool::give_back(size_t unit) {
  if (is_permanent_ || of(unit) == nullptr) return;
  of(unit)->taken = false;
  latest_ = std::exchange(space_of_[unit], nullptr);
}

void Pool::clear() {
  latest_ = nullptr;
  spaces_.clear();
  memory_.clear();
}

size_t Pool::bytes() const {
  size_t total = 0;
  for (const Arena& arena : memory_) total += arena.bytes();
  return total;
}

}  // namespace shardwise
