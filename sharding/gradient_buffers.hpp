// Where whole gradients wait for their reduction.
#pragma once

#include <list>

#include "sharding/arena.hpp"

namespace shardwise {

// Buckets take turns in slots of memory that peers can read. One that gets a gradient before its
// turn has come waits in private memory, so that any order of arrival works.
class GradientBuffers {
 public:
  // Collective. With `keep`, every bucket has its own slot.
  GradientBuffers(const Layout& layout, Communicator& comm, bool keep);

  // A bucket's buffer for this pass, ready for work on `stream`.
  Buffer open(size_t bucket, Stream stream);
  // Moves the next bucket into its slot, has `reduce` queue its work on `stream`, and frees both.
  void drain(size_t bucket, Stream stream, const std::function<void(Buffer)>& reduce);

  size_t bytes() const;

 private:
  struct Space {
    void* data;
    // Recorded after the last work that used it.
    std::unique_ptr<Event> free;
    // Private spaces only.
    Memory memory = {};
    bool taken = false;
  };

  Space& slot_of(size_t bucket) { return slots_[bucket % slots_.size()]; }
  Space& take_private(size_t bytes);

  const Layout& layout_;
  Device& device_;
  Arena slot_memory_;
  std::vector<Space> slots_;
  // Kept for later passes, which are likely to need them again.
  std::list<Space> private_;
  std::vector<Space*> space_of_;
  size_t next_ = 0;
};

}  // namespace shardwise
