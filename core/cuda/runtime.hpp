// What all code that calls the CUDA runtime needs.
#pragma once

#include <cuda_runtime_api.h>

#include "core/device.hpp"

namespace shardwise::cuda {

inline void check(cudaError_t code, std::string_view action) {
  if (code == cudaSuccess) return;
  cudaGetLastError();  // Or the caller's next check would find our error.
  fail(code == cudaErrorMemoryAllocation ? Status::kMemory : Status::kSystem, "cannot ", action,
       ": ", cudaGetErrorString(code));
}

inline cudaStream_t native(Stream stream) { return static_cast<cudaStream_t>(stream.handle); }

// Makes a GPU current for a scope. It never throws, so destructors can use it: if the GPU is lost,
// the calls within the scope say so.
class OnDevice {
 public:
  explicit OnDevice(int index) : index_(index) {
    cudaGetDevice(&previous_);
    if (previous_ != index_) cudaSetDevice(index_);
  }
  ~OnDevice() {
    if (previous_ != index_) cudaSetDevice(previous_);
  }
  OnDevice(const OnDevice&) = delete;
  OnDevice& operator=(const OnDevice&) = delete;

 private:
  int index_;
  int previous_ = 0;
};

}  // namespace shardwise::cuda
