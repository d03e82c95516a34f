// How the values of a tensor are stored.
#pragma once

#include "core/buffer.hpp"

namespace shardwise {

struct Encoding {
  Dtype dtype = Dtype::kF32;

  // The size and type of a buffer that holds so many values.
  Buffer buffer_for(size_t values) const { return {.count = values, .dtype = dtype}; }
};

}  // namespace shardwise
