#include "sharding/transient_memory.hpp"

#include <utility>

namespace shardwise {

TransientMemory::TransientMemory(const Mesh& mesh, Allocator* allocator, Stream stream)
    : mesh_(mesh), allocator_(allocator), stream_(stream), zeroed_(mesh.device().make_event()) {}

void TransientMemory::begin_call(Stream stream) {
  const bool is_another = std::exchange(stream_, stream).handle != stream.handle;
  if (has_allocator() && is_another) zeroed_->hold(stream);
}

// The zeroing is on the caller's stream, since the engine's may be waiting for another rank.
MemorySource TransientMemory::source() {
  if (!has_allocator()) return local(mesh_.device());
  return [this](size_t bytes) {
    Memory memory = borrow(Allocator::kNoUnit, bytes);
    mesh_.device().zero(memory.data(), bytes, stream_);
    zeroed_->relay(stream_, mesh_.stream());
    return memory;
  };
}

MemorySource TransientMemory::source_for_windows(Communicator& comm) {
  if (comm.has_local_windows()) return source();
  return [this, &comm](size_t bytes) {
    if (has_allocator()) allocator_->trim();
    return shared(comm)(bytes);
  };
}

Memory TransientMemory::borrow(size_t unit, size_t bytes) {
  const auto release = [this, unit](void* data) { allocator_->release(data, unit, stream_); };
  return {Owner(allocator_->allocate(bytes, unit, stream_), release), bytes};
}

}  // namespace shardwise
