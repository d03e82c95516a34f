// Device memory for the buffers that an engine needs only for a while, or finds that it needs in
// mid-pass. It comes from the caller's allocator if there is one, and else from the device.
#pragma once

#include "core/allocator.hpp"
#include "sharding/arena.hpp"
#include "sharding/mesh.hpp"

namespace shardwise {

class TransientMemory {
 public:
  // `allocator` may be null. `stream` is that of the call that creates the engine.
  TransientMemory(const Mesh& mesh, Allocator* allocator, Stream stream);

  // An allocator orders its memory with the caller's stream, so each engine call names that here.
  void begin_call(Stream stream);
  Stream callers_stream() const { return stream_; }
  bool has_allocator() const { return allocator_ != nullptr; }

  // Zeroed, for any stream of this call or a later one. Free it only once its work is done.
  MemorySource source();
  // For windows of `comm`. If peers address those, this is collective and blocking.
  MemorySource source_for_windows(Communicator& comm);
  // From the allocator, for work on the caller's stream from now on. Free it only once that stream
  // has waited for its work.
  Memory borrow(size_t unit, size_t bytes);

 private:
  const Mesh& mesh_;
  Allocator* allocator_;
  Stream stream_;
  // Follows the zeroing of all that `source` has given.
  std::unique_ptr<Event> zeroed_;
};

}  // namespace shardwise
