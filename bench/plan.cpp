// Plans a model of 100,000 tensors for 4,096 ranks, at each stage.
#include <benchmark/benchmark.h>

#include <string>

#include "shardwise/shardwise.hpp"

namespace {

constexpr size_t kTensors = 100'000;
constexpr size_t kTensorsInUnit = 10;
constexpr int kRanks = 4096;

void plan(benchmark::State& state) {
  std::vector<std::string> names(kTensors);
  std::vector<int64_t> counts(kTensors);
  std::vector<sw_param> params;
  for (size_t i = 0; i < kTensors; ++i) {
    names[i] = "model.layers." + std::to_string(i) + ".weight";
    counts[i] = int64_t{4096} << i % 13;
    params.push_back({names[i].c_str(), i % 4 == 0 ? SW_F32 : SW_BF16, 1, &counts[i], nullptr, 0,
                      i / kTensorsInUnit, nullptr, SW_TRAINED, 0});
  }
  sw_engine_options options = SW_ENGINE_OPTIONS_INIT;
  options.stage = static_cast<int32_t>(state.range(0));
  for ([[maybe_unused]] auto turn : state) {
    sw_memory_report memory = SW_MEMORY_REPORT_INIT;
    uint64_t sent = 0;
    sw::check(sw_plan(params.data(), params.size(), sizeof(sw_param), &options, SW_DEVICE_CUDA,
                      kRanks, &memory, &sent));
  }
}
BENCHMARK(plan)->ArgName("stage")->DenseRange(0, 3)->Unit(benchmark::kMillisecond);

}  // namespace

BENCHMARK_MAIN();
