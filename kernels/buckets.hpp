// Groups a list of tensors into buckets of bounded size, in their order.
#pragma once

#include <span>
#include <vector>

#include "core/buffer.hpp"

namespace shardwise {

// Returns each tensor's bucket, numbered by first use. A bucket has one type and, unless it is a
// single tensor, at most `max_bytes`. Empty tensors join any bucket of their type.
std::vector<size_t> assign_buckets(std::span<const Buffer> tensors, size_t max_bytes);

}  // namespace shardwise
