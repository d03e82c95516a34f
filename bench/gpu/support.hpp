// Timing on a GPU. The programs print rows for the table of tools/gpu-kit.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdio>

#include "../kernel_cases.hpp"
#include "../support.hpp"

namespace shardwise::bench {

inline void ok(cudaError_t code) {
  if (code != cudaSuccess) throw std::runtime_error(cudaGetErrorString(code));
}

inline std::shared_ptr<char> allocate_on_gpu(size_t bytes) {
  void* data = nullptr;
  ok(cudaMalloc(&data, bytes));
  return {static_cast<char*>(data), cudaFree};
}

inline void copy_now(void* to, const void* from, size_t bytes) {
  ok(cudaMemcpy(to, from, bytes, cudaMemcpyDefault));
  ok(cudaDeviceSynchronize());
}

inline constexpr DeviceMemory kGpu{SW_DEVICE_CUDA, allocate_on_gpu, copy_now};

struct Effort {
  // "tiny" only shows that the program runs, as on the simulator.
  Effort(int argc, char** argv) : is_tiny(argc > 1 && argv[1] == std::string("tiny")) {}

  std::vector<size_t> counts() const { return is_tiny ? gpt2_counts(1, 100, 16) : gpt2_counts(); }

  int turns() const { return is_tiny ? 1 : 7; }

  // The median seconds of a call of each, on the null stream. They take turns.
  std::vector<double> race(const std::vector<std::function<void()>>& rivals) const {
    const int calls = is_tiny ? 1 : 20;
    std::vector<std::vector<double>> times(rivals.size());
    for (int turn = 0; turn < turns(); ++turn) {
      for (size_t k = 0; k < rivals.size(); ++k) {
        const auto run = [&](int count) {
          for (int call = 0; call < count; ++call) rivals[k]();
          ok(cudaDeviceSynchronize());
        };
        run(1);  // It warms up, and brings the ranks together.
        times[k].push_back(seconds_for([&] { run(calls); }) / calls);
      }
    }
    std::vector<double> medians(times.size());
    std::transform(times.begin(), times.end(), medians.begin(), median);
    return medians;
  }

  bool is_tiny;
};

// The target is the least speed-up; 0 for none.
inline void print_row(const std::string& work, double ours, const char* peer, double theirs,
                      double target) {
  std::printf("time\t%s\t%g\t%s\t%g\t%g\n", work.c_str(), ours, peer, theirs, target);
  std::fflush(stdout);
}

}  // namespace shardwise::bench
