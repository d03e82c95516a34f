// The one anonymous file that the ranks of a communicator share. It has no name, so it needs no
// room in /dev/shm and vanishes with the last process.
#pragma once

#include <vector>

#include "core/device.hpp"
#include "core/host/descriptor.hpp"

namespace shardwise::shm {

class Segment {
 public:
  // Whether writes through a mapping reach the file, or go to private copies of its pages.
  enum class Writes : uint8_t { kShared, kPrivate };

  static Segment create();
  explicit Segment(Descriptor file) : file_(std::move(file)) {}

  int fd() const { return file_.get(); }

  // Gives pages to a range, so that a shortage is an error here and not SIGBUS later.
  void commit(size_t offset, size_t bytes) const;
  void decommit(size_t offset, size_t bytes) const;
  Memory map(size_t offset, size_t bytes, Writes writes = Writes::kShared) const;
  // Asks for huge pages for a range that is mapped at `data` and not yet committed. The system may
  // ignore the request.
  void ask_for_huge_pages(std::byte* data, size_t offset, size_t bytes) const;

  // Takes a POSIX record lock on the rank's byte of the file, which marks the rank as alive for as
  // long as its process lives. Unlike a process id this works across PID namespaces, and unlike a
  // socket it is not inherited by fork. Returns false if another process holds the lock.
  bool lock_rank(int rank) const;
  bool is_locked_by_another(int rank) const;

 private:
  Descriptor file_;
};

// Allocates sw_comm_alloc memory. Each allocation is a range of the segment with a part for every
// rank, and every rank maps all of it. All ranks make the same calls, so offsets mean the same to
// all.
class Heap {
 public:
  static constexpr int64_t kNotShared = -1;

  Heap(const Segment& segment, size_t start, int rank, int size)
      : segment_(segment), end_(start), rank_(rank), size_(size) {}

  // Returns this rank's part of a new allocation. All parts stay mapped while it lives, and until
  // it is discarded or the heap is destroyed.
  Memory allocate(size_t bytes);
  // Maps all parts of an allocation once more, copy-on-write.
  Memory map_privately(const void* part) const;
  void discard(const void* part);

  bool empty() const { return blocks_.empty(); }
  // Returns where a range of this rank's memory lies in the segment, or kNotShared.
  int64_t offset_of(const void* data, size_t bytes) const;
  std::byte* address_of(int64_t offset) const;
  // The place in another rank's part that corresponds to `data` in ours.
  std::byte* counterpart(const void* data, int rank) const;

 private:
  struct Block {
    size_t offset;
    size_t part_bytes;
    SharedMemory mapping;
  };

  const Block* find(const void* data) const;

  const Segment& segment_;
  size_t end_;
  int rank_;
  int size_;
  std::vector<Block> blocks_;
};

}  // namespace shardwise::shm
