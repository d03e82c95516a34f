// What all code that calls the CUDA runtime needs.
#pragma once

#include <cuda_runtime_api.h>
#include <dlfcn.h>

#include "core/device.hpp"

namespace shardwise::cuda {

inline void check(cudaError_t code, std::string_view action) {
  if (code == cudaSuccess) return;
  cudaGetLastError();  // Or the caller's next check would find our error.
  fail(code == cudaErrorMemoryAllocation ? Status::kMemory : Status::kSystem, "cannot ", action,
       ": ", cudaGetErrorString(code));
}

inline cudaStream_t native(Stream stream) { return static_cast<cudaStream_t>(stream.handle); }

// As Device::capture_of.
inline uint64_t capture_of(Stream stream) {
  if (stream.handle == nullptr) return 0;
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  unsigned long long id = 0;  // NOLINT(google-runtime-int): it is CUDA's type.
  check(cudaStreamGetCaptureInfo(native(stream), &status, &id), "query a stream");
  return status == cudaStreamCaptureStatusNone     ? 0
         : status == cudaStreamCaptureStatusActive ? id + 1
                                                   : UINT64_MAX;
}

// All that this module launches.
inline std::vector<const void*>& known_kernels() {
  static std::vector<const void*> kernels;
  return kernels;
}

// CUDA may otherwise load one at its first launch, and wait there for a kernel that waits for
// peers.
inline void load_kernels() {
  for (const void* kernel : known_kernels()) {
    cudaFuncAttributes attributes{};
    check(cudaFuncGetAttributes(&attributes, kernel), "load a kernel");
  }
}

// Whether the process has a context there. Only the driver can tell without making one.
inline bool is_in_use(int index) {
  using Ask = int (*)(int device, unsigned* flags, int* is_active);
  static const auto ask = [] {
    void* driver = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
    return driver != nullptr ? reinterpret_cast<Ask>(dlsym(driver, "cuDevicePrimaryCtxGetState"))
                             : nullptr;
  }();
  unsigned flags = 0;
  int is_active = 1;
  return ask == nullptr || ask(index, &flags, &is_active) != 0 || is_active != 0;
}

// Makes a GPU current for a scope. It never throws, so destructors can use it: if the GPU is lost,
// the calls within the scope say so. It does not go back to a GPU that is not in use, since each
// rank would then take hundreds of MiB on GPU 0, where every thread starts.
class OnDevice {
 public:
  explicit OnDevice(int index) : index_(index) {
    cudaGetDevice(&previous_);
    if (previous_ != index_) cudaSetDevice(index_);
  }
  ~OnDevice() {
    if (previous_ != index_ && is_in_use(previous_)) cudaSetDevice(previous_);
  }
  OnDevice(const OnDevice&) = delete;
  OnDevice& operator=(const OnDevice&) = delete;

 private:
  int index_;
  int previous_ = 0;
};

}  // namespace shardwise::cuda
