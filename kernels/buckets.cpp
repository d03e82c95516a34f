// Assigns tensors to buckets greedily, with one open bucket for each type.
#include "kernels/buckets.hpp"

#include <map>

namespace shardwise {

std::vector<size_t> assign_buckets(std::span<const Buffer> tensors, size_t max_bytes) {
  require(max_bytes > 0, "the size of a bucket must be at least 1 byte");
  struct Open {
    size_t bucket;
    size_t bytes;
  };
  std::map<Dtype, Open> open;
  std::vector<size_t> buckets;
  size_t next = 0;
  for (const Buffer& tensor : tensors) {
    const size_t bytes = times(tensor.count, size_of(tensor.dtype));
    const auto [entry, is_first] = open.try_emplace(tensor.dtype);
    Open& current = entry->second;
    const bool overflows = bytes > 0 && current.bytes > 0 && current.bytes + bytes > max_bytes;
    if (is_first || overflows) current = {.bucket = next++, .bytes = 0};
    current.bytes = plus(current.bytes, bytes);
    buckets.push_back(current.bucket);
  }
  return buckets;
}

}  // namespace shardwise
