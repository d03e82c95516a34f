#pragma once

#include "core/device.hpp"

namespace shardwise {

// As sw_allocator.
class Allocator {
 public:
  static constexpr size_t kNoUnit = SIZE_MAX;

  virtual ~Allocator() = default;
  virtual void* allocate(size_t bytes, size_t unit, Stream stream) = 0;
  virtual void release(void* data, size_t unit, Stream stream) = 0;
  virtual void trim() = 0;
};

}  // namespace shardwise
