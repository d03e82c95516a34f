// Declares and launches CUDA kernels.
#pragma once

#include <climits>

#include "core/cuda/runtime.hpp"

namespace shardwise::cuda {

constexpr int kThreads = 256;

// A kernel's address. Naming this variable registers the kernel when the module is loaded.
template <auto kKernel>
inline const void* const kRegistered =
    registered_kernels().emplace_back(reinterpret_cast<const void*>(kKernel));

// Launches `blocks` blocks of kThreads on the current GPU. A kernel takes one struct.
template <auto kKernel, class Args>
void launch(size_t blocks, Stream stream, const Args& args) {
  static_assert(std::is_same_v<decltype(kKernel), void (*)(Args)>);
  if (blocks == 0) return;
  require(blocks <= INT_MAX, "a kernel of ", blocks, " blocks is past CUDA's limit");
  void* arguments[] = {const_cast<Args*>(&args)};
  check(cudaLaunchKernel(kRegistered<kKernel>, static_cast<unsigned>(blocks), kThreads, arguments,
                         0, native(stream)),
        "launch a kernel");
}

}  // namespace shardwise::cuda

// Declares a kernel. Its arguments stay in constant memory even where they are indexed. A third
// argument says how many of its blocks an SM must hold, where ptxas would spill to fit more.
#define SW_KERNEL(name, Args, ...)                                                                \
  __global__ __launch_bounds__(::shardwise::cuda::kThreads __VA_OPT__(, ) __VA_ARGS__) void name( \
      const __grid_constant__ Args args)
