#include "sharding/gradient_buffers.hpp"

#include <utility>

namespace shardwise {
namespace {

// One is filled while the other is reduced.
constexpr size_t kRotatingSlots = 2;

Buffer view(const Bucket& bucket, void* data) { return {data, bucket.count, bucket.dtype}; }

}  // namespace

GradientBuffers::GradientBuffers(const Layout& layout, Communicator& comm, bool keep)
    : layout_(layout), device_(comm.device()), space_of_(layout.buckets().size()) {
  const std::vector<Bucket>& buckets = layout.buckets();
  const size_t slots = keep ? buckets.size() : std::min(kRotatingSlots, buckets.size());
  std::vector<size_t> bytes(slots);
  for (size_t i = 0; i < buckets.size(); ++i) {
    const Buffer shape = view(buckets[i], nullptr);
    bytes[i % slots] = std::max(bytes[i % slots], shape.bytes());
    comm.reserve_sources(shape);
  }
  slot_memory_ = Arena(comm, slots, [&](size_t slot) { return Buffer{nullptr, bytes[slot]}; });
  for (size_t slot = 0; slot < slots; ++slot) {
    slots_.push_back({slot_memory_[slot].data, device_.make_event()});
  }
}

Buffer GradientBuffers::open(size_t bucket, Stream stream) {
  const Bucket& shape = layout_.buckets()[bucket];
  Space*& space = space_of_[bucket];
  if (space == nullptr) {
    const bool has_turn = bucket < next_ + slots_.size();
    space = has_turn ? &slot_of(bucket) : &take_private(view(shape, nullptr).bytes());
  }
  space->free->hold(stream);
  return view(shape, space->data);
}

void GradientBuffers::drain(size_t bucket, Stream stream,
                            const std::function<void(Buffer)>& reduce) {
  Space& slot = slot_of(bucket);
  const Buffer buffer = view(layout_.buckets()[bucket], slot.data);
  Space* space = std::exchange(space_of_[bucket], nullptr);
  if (space != nullptr && space != &slot) {
    device_.copy(slot.data, space->data, buffer.bytes(), stream);
    space->free->record(stream);
    space->taken = false;
  }
  reduce(buffer);
  slot.free->record(stream);
  next_ = (bucket + 1) % space_of_.size();
}

size_t GradientBuffers::bytes() const {
  size_t total = slot_memory_.bytes();
  for (const Space& space : private_) total += space.memory.bytes();
  return total;
}

GradientBuffers::Space& GradientBuffers::take_private(size_t bytes) {
  Space* best = nullptr;
  for (Space& space : private_) {
    if (space.taken || space.memory.bytes() < bytes) continue;
    if (best == nullptr || space.memory.bytes() < best->memory.bytes()) best = &space;
  }
  if (best == nullptr) {
    Memory memory = device_.allocate(bytes);
    void* data = memory.data();
    best = &private_.emplace_back(Space{data, device_.make_event(), std::move(memory)});
  }
  best->taken = true;
  return *best;
}

}  // namespace shardwise
