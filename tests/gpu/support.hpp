// For tests that are only about GPUs.
#pragma once

#include <cuda_runtime_api.h>

#include "tests/support/ranks.hpp"

namespace shardwise::test {

// Its tests run as Name/cuda.
#define RUN_ON_GPUS(Suite)                                           \
  INSTANTIATE_TEST_SUITE_P(, Suite, testing::Values(SW_DEVICE_CUDA), \
                           [](auto /*test*/) { return std::string("cuda"); })

inline void ok(cudaError_t code) {
  if (code != cudaSuccess) throw std::runtime_error(cudaGetErrorString(code));
}

inline cudaStream_t native(const TestStream& stream) {
  return static_cast<cudaStream_t>(static_cast<sw_stream>(stream));
}

inline bool is_simulated() {
  const char* preloaded = std::getenv("LD_PRELOAD");
  return preloaded != nullptr && std::string_view(preloaded).find("gpusim") != std::string::npos;
}

}  // namespace shardwise::test
