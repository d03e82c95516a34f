// Helpers for all code that calls the CUDA runtime: errors, streams and the current GPU.
#pragma once

#include <cuda_runtime_api.h>
#include <dlfcn.h>

#include "core/device.hpp"

namespace shardwise::cuda {

// Throws "cannot `action`", with CUDA's reason, unless `code` is a success.
inline void check(cudaError_t code, std::string_view action) {
  if (code == cudaSuccess) return;
  cudaGetLastError();  // Clears the error, which the program's next check would otherwise find.
  fail(code == cudaErrorMemoryAllocation ? Status::kMemory : Status::kSystem, "cannot ", action,
       ": ", cudaGetErrorString(code));
}

inline cudaStream_t native(Stream stream) { return static_cast<cudaStream_t>(stream.handle); }

// Returns a number for the graph capture that `stream` is in: 0 if there is none, and UINT64_MAX if
// the capture has been invalidated.
inline uint64_t capture_of(Stream stream) {
  if (stream.handle == nullptr) return 0;
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  unsigned long long id = 0;  // NOLINT(google-runtime-int): it is CUDA's type.
  check(cudaStreamGetCaptureInfo(native(stream), &status, &id), "query a stream");
  if (status == cudaStreamCaptureStatusNone) return 0;
  return status == cudaStreamCaptureStatusActive ? id + 1 : UINT64_MAX;
}

// Returns every kernel that this module can launch.
inline std::vector<const void*>& registered_kernels() {
  static std::vector<const void*> kernels;
  return kernels;
}

// Loads every kernel on the current GPU. CUDA would otherwise load a kernel at its first launch,
// and could block there behind a kernel that waits for peers.
inline void load_kernels() {
  for (const void* kernel : registered_kernels()) {
    cudaFuncAttributes attributes{};
    check(cudaFuncGetAttributes(&attributes, kernel), "load a kernel");
  }
}

// Returns whether the process has a CUDA context on a GPU. Only the driver can tell without making
// one.
inline bool has_context(int index) {
  using GetState = int (*)(int device, unsigned* flags, int* is_active);
  static const auto get_state = [] {
    void* driver = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
    return driver != nullptr
               ? reinterpret_cast<GetState>(dlsym(driver, "cuDevicePrimaryCtxGetState"))
               : nullptr;
  }();
  unsigned flags = 0;
  int is_active = 1;
  return get_state == nullptr || get_state(index, &flags, &is_active) != 0 || is_active != 0;
}

// Makes a GPU current for a scope. It never throws, so destructors can use it: if the GPU is lost,
// the calls within the scope say so. It does not go back to a GPU that has no context, since each
// rank would then take hundreds of MiB on GPU 0, where every thread starts.
class OnDevice {
 public:
  explicit OnDevice(int index) : index_(index) {
    cudaGetDevice(&previous_);
    if (previous_ != index_) cudaSetDevice(index_);
  }
  ~OnDevice() {
    if (previous_ != index_ && has_context(previous_)) cudaSetDevice(previous_);
  }
  OnDevice(const OnDevice&) = delete;
  OnDevice& operator=(const OnDevice&) = delete;

 private:
  int index_;
  int previous_ = 0;
};

}  // namespace shardwise::cuda
