// Each host kernel on the tensors of GPT-2 small, which are far larger than any cache, taking turns
// with the fastest copy that reads and writes as many bytes in all, on as many threads.
#include <benchmark/benchmark.h>

#include <thread>

#include "copy.hpp"
#include "kernel_cases.hpp"
#include "record.hpp"
#include "support.hpp"

namespace shardwise::bench {
namespace {

constexpr size_t kCopyBytes = size_t{16} * 124'439'808;  // Half the traffic of the heaviest kernel.

void copy_on_threads(Copy copy, size_t bytes, int threads) {
  static const std::array buffers = {allocate(kCopyBytes), allocate(kCopyBytes)};
  [[maybe_unused]] static const void* touched = std::memset(buffers[0].get(), 1, kCopyBytes);
  const size_t each = bytes / threads / 64 * 64;
  const auto part = [=](size_t i) {
    copy(buffers[1].get() + i * each, buffers[0].get() + i * each, each);
  };
  std::vector<std::jthread> helpers;
  for (int i = 1; i < threads; ++i) helpers.emplace_back(part, i);
  part(0);
}

// Compares a thousand elements of the first run's result with scalar arithmetic.
void check(const Kernel& kernel, const Workspace& workspace, const char* name) {
  const bool is_norm = kernel.result.data == nullptr;
  std::vector<std::pair<size_t, double>> expected;
  for (size_t i = 0; i < (is_norm ? 1 : 1000); ++i) {
    const size_t index = workspace.elements - 1 - i * (workspace.elements / 1000);
    expected.emplace_back(index, kernel.expected(index));
  }
  sw::check(kernel.run());
  sw::check(kernel.decode());
  const double precision = is_norm || kernel.result.dtype == SW_F32 ? 1e-5 : 0x1p-8;
  for (const auto& [index, value] : expected) {
    expect_near(is_norm ? *workspace.norm : kernel.result[index], value,
                precision * std::abs(value) + kernel.tolerance + 1e-7, name);
  }
}

void measure(benchmark::State& state, const std::string& name, const Setup& setup, sw_dtype dtype) {
  const auto threads = static_cast<int>(state.range(0));
  Workspace workspace(kHost, gpt2_counts(), threads);
  const Kernel kernel = setup(workspace, dtype);
  const size_t traffic = kernel.traffic(workspace.elements);
  check(kernel, workspace, name.c_str());
  const auto time_copy = [&](Copy copy) {
    return seconds_for([&] { copy_on_threads(copy, traffic / 2, threads); });
  };
  fastest_copy(time_copy);  // It touches the pages.
  std::vector<double> ours;
  std::vector<double> copies;
  for ([[maybe_unused]] auto turn : state) {
    ours.push_back(seconds_for([&] { sw::check(kernel.run()); }));
    copies.push_back(fastest_copy(time_copy));
    state.SetIterationTime(ours.back());
  }
  state.counters["GB/s"] = static_cast<double>(traffic) / median(ours) / 1e9;
  state.counters["copy GB/s"] = static_cast<double>(traffic) / median(copies) / 1e9;
  state.counters["% of copy"] = std::round(100 * median(copies) / median(ours));
  record("kernels", {{"kernel", name}, {"dtype", name_of(dtype)}, {"threads", threads}},
         {{"Shardwise", ours}, {"copy", copies}});
}

void register_all() {
  const auto cores = static_cast<int>(std::thread::hardware_concurrency());
  for (const auto& [name, setup] : kernel_cases()) {
    for (const sw_dtype dtype : kTypes) {
      auto* entry = benchmark::RegisterBenchmark((name + "/" + name_of(dtype)).c_str(), measure,
                                                 name, setup, dtype);
      entry->ArgName("threads")->Arg(1)->UseManualTime()->Iterations(7)->Unit(
          benchmark::kMillisecond);
      if (cores > 1) entry->Arg(cores);
    }
  }
}

}  // namespace
}  // namespace shardwise::bench

int main(int argc, char** argv) try {
  benchmark::Initialize(&argc, argv);
  shardwise::bench::register_all();
  benchmark::RunSpecifiedBenchmarks();
  benchmark::Shutdown();
} catch (const std::exception& error) {
  std::fprintf(stderr, "kernel_bench: %s\n", error.what());
  return 1;
}
