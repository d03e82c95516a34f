// Flat buffers in one allocation, and tables of the fragments in them.
#pragma once

#include "comm/communicator.hpp"
#include "sharding/layout.hpp"

namespace shardwise {

// Gives zeroed memory of some kind.
using Source = std::function<Memory(size_t bytes)>;

// Of this rank alone: on the device, or pinned on the host.
inline Source local(Device& device, bool pinned = false) {
  return [&device, pinned](size_t bytes) {
    return pinned ? device.allocate_pinned(bytes) : device.allocate(bytes);
  };
}

// For windows. It lives as long as the communicator, and getting it is collective and blocking.
inline Source shared(Communicator& comm) {
  return [&comm](size_t bytes) { return Memory(Owner(comm.allocate(bytes), [](void*) {}), bytes); };
}

class Arena {
 public:
  Arena() = default;
  // `shape` gives the count and type of each buffer.
  Arena(const Source& source, size_t buffers, const std::function<Buffer(size_t index)>& shape) {
    size_t bytes = 0;
    for (size_t index = 0; index < buffers; ++index) {
      buffers_.push_back(shape(index));
      bytes = plus(bytes, round_up(buffers_.back().bytes(), Device::kAlignment));
    }
    if (bytes > 0) memory_ = source(bytes);
    std::byte* next = memory_.data();
    for (Buffer& buffer : buffers_) {
      buffer.data = next;
      next += round_up(buffer.bytes(), Device::kAlignment);
    }
  }

  Buffer operator[](size_t index) const { return buffers_[index]; }
  size_t size() const { return buffers_.size(); }
  size_t bytes() const { return memory_.bytes(); }

 private:
  Memory memory_;
  std::vector<Buffer> buffers_;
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

// The caller's own tensors for the parameters of a bucket.
inline TensorTable callers_tensors(Kernels& kernels, const Config& config, const Layout& layout,
                                   size_t bucket) {
  std::vector<TableEntry> entries;
  for (const size_t param : layout.buckets()[bucket].params) {
    const Placement& place = layout.placement(param);
    const Param& given = config.params[param];
    entries.push_back({{given.data, place.count, given.dtype()}, place.offset});
  }
  return kernels.make_table(std::move(entries));
}

}  // namespace shardwise
