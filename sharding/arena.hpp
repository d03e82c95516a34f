// Flat buffers in one allocation, and tables of the fragments in them.
#pragma once

#include "comm/communicator.hpp"
#include "sharding/layout.hpp"

namespace shardwise {

class Arena {
 public:
  // The count and type of buffer `index`.
  using Shape = std::function<Buffer(size_t index)>;

  Arena() = default;
  // Memory of this rank alone.
  Arena(Device& device, size_t buffers, const Shape& shape) {
    memory_ = device.allocate(measure(buffers, shape));
    place(memory_.data());
  }
  // Memory for windows, which lives as long as the communicator. Collective.
  Arena(Communicator& comm, size_t buffers, const Shape& shape) {
    place(comm.allocate(measure(buffers, shape)));
  }

  Buffer operator[](size_t index) const { return buffers_[index]; }
  size_t size() const { return buffers_.size(); }
  size_t bytes() const { return bytes_; }

 private:
  size_t measure(size_t buffers, const Shape& shape) {
    for (size_t index = 0; index < buffers; ++index) {
      buffers_.push_back(shape(index));
      bytes_ = plus(bytes_, round_up(buffers_.back().bytes(), Device::kAlignment));
    }
    return bytes_;
  }

  void place(std::byte* next) {
    for (Buffer& buffer : buffers_) {
      buffer.data = next;
      next += round_up(buffer.bytes(), Device::kAlignment);
    }
  }

  Memory memory_;
  std::vector<Buffer> buffers_;
  size_t bytes_ = 0;
};

// Part `index` of `parts` equal ones.
inline Buffer part_of(Buffer whole, int index, int parts) {
  return whole.slice(whole.count / parts * index, whole.count / parts);
}

// An absent table if `part` is empty.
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
