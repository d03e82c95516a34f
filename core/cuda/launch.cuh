#pragma once

#include <climits>

#include "core/cuda/runtime.hpp"

namespace shardwise::cuda {

constexpr int kThreads = 256;

// Launches `blocks` blocks of kThreads on the current GPU. A kernel takes one struct.
template <class Args>
void launch(void (*kernel)(Args), size_t blocks, Stream stream, Args args) {
  if (blocks == 0) return;
  require(blocks <= INT_MAX, "a kernel of ", blocks, " blocks is past CUDA's limit");
  void* arguments[] = {&args};
  check(cudaLaunchKernel(reinterpret_cast<const void*>(kernel), static_cast<unsigned>(blocks),
                         kThreads, arguments, 0, native(stream)),
        "launch a kernel");
}

}  // namespace shardwise::cuda

// Declares a kernel. Its arguments stay in constant memory even where they are indexed.
#define SW_KERNEL(name, Args)                                          \
  __global__ __launch_bounds__(::shardwise::cuda::kThreads) void name( \
      const __grid_constant__ Args args)
