// For tests that are only about GPUs.
#pragma once

#include <cuda_runtime_api.h>

#include <future>
#include <thread>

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

// For tests that need the simulator's report, its count of memory or its settings.
class OnTheSimulator : public OnEachDevice {
 protected:
  void SetUp() override {
    if (!is_simulated()) GTEST_SKIP() << "it needs the simulator";
  }
};

inline std::shared_ptr<char> zeros(size_t bytes) {
  void* data = nullptr;
  ok(cudaMalloc(&data, bytes));
  ok(cudaMemset(data, 0, bytes));
  ok(cudaDeviceSynchronize());
  return {static_cast<char*>(data), cudaFree};
}

inline void sleep_until(const std::function<bool()>& condition) {
  while (!condition()) std::this_thread::sleep_for(std::chrono::milliseconds(2));
}

// Holds up a stream until it is opened, as a kernel does that waits for another rank.
class Gate {
 public:
  explicit Gate(const TestStream& stream) {
    const auto wait = [](void* opened) {
      std::unique_ptr<std::future<void>>(static_cast<std::future<void>*>(opened))->wait();
    };
    ok(cudaLaunchHostFunc(native(stream), wait, new std::future(opened_.get_future())));
  }

  void open() { opened_.set_value(); }

 private:
  std::promise<void> opened_;
};

}  // namespace shardwise::test
