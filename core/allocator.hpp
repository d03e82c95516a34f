// A framework's allocator, from which an engine takes its transient buffers.
#pragma once

#include "core/device.hpp"

namespace shardwise {

// The C++ form of sw_allocator, which says what each method must do.
class Allocator {
 public:
  static constexpr size_t kNoUnit = SIZE_MAX;

  virtual ~Allocator() = default;
  virtual void* allocate(size_t bytes, size_t unit, Stream stream) = 0;
  virtual void release(void* data, size_t unit, Stream stream) = 0;
  virtual void trim() = 0;
};

}  // namespace shardwise
