// Flat buffers in one allocation, and tables of the fragments in them.
#pragma once

#include "comm/communicator.hpp"
#include "sharding/layout.hpp"

namespace shardwise {

// Gives zeroed memory of some kind.
using MemorySource = std::function<Memory(size_t bytes)>;

// Memory of this rank alone: on the device, or pinned on the host.
inline MemorySource local(Device& device, bool pinned = false) {
  return [&device, pinned](size_t bytes) {
    return pinned ? device.allocate_pinned(bytes) : device.allocate(bytes);
  };
}

// Memory that peers can reach through a window. It lives at least as long as the communicator, and
// getting it is collective and blocking.
inline MemorySource shared(Communicator& comm) {
  return [&comm](size_t bytes) { return comm.allocate(bytes).part(0, bytes); };
}

class Arena {
 public:
  Arena() = default;
  // `shapes` gives the count and type of each buffer.
  Arena(const MemorySource& source, std::vector<Buffer> shapes) : buffers_(std::move(shapes)) {
    const size_t bytes = bytes_for(buffers_);
    if (bytes > 0) memory_ = source(bytes);
    std::byte* next = memory_.data();
    for (Buffer& buffer : buffers_) {
      buffer.data = next;
      next += aligned_bytes(buffer);
    }
  }

  // For buffers that have their places already, which `memory` keeps alive.
  Arena(Memory memory, std::vector<Buffer> buffers)
      : memory_(std::move(memory)), buffers_(std::move(buffers)) {}

  static size_t bytes_for(const std::vector<Buffer>& shapes) {
    size_t bytes = 0;
    for (const Buffer& shape : shapes) bytes = plus(bytes, aligned_bytes(shape));
    return bytes;
  }

  Buffer operator[](size_t index) const { return buffers_[index]; }
  size_t bytes() const { return memory_.bytes(); }
  Buffer all() const { return {memory_.data(), memory_.bytes()}; }

 private:
  Memory memory_;
  std::vector<Buffer> buffers_;
};

// Cuts a buffer into `parts` equal parts, and gives the one at `index`.
inline Buffer part_of(Buffer whole, int index, int parts) {
  return whole.slice(whole.count / parts * index, whole.count / parts);
}

// The fragments that lie in `part` of a bucket, for a kernel. The table is absent if `part` is
// empty.
inline TensorTable table_of(Kernels& kernels, const std::vector<Fragment>& fragments, Buffer part) {
  if (part.count == 0) return {};
  std::vector<TableEntry> entries;
  entries.reserve(fragments.size());
  for (const Fragment& fragment : fragments) {
    entries.push_back(
        {part.slice(fragment.offset, fragment.count), fragment.offset, fragment.param});
  }
  return kernels.make_table(std::move(entries));
}

}  // namespace shardwise
