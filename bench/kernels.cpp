// Each host kernel on the tensors of GPT-2 small, which are far larger than any cache, taking turns
// with a memcpy that reads and writes as many bytes in all, on as many threads.
#include <benchmark/benchmark.h>

#include <array>
#include <cmath>
#include <cstring>
#include <functional>
#include <map>
#include <random>
#include <string>
#include <thread>

#include "shardwise/shardwise.hpp"
#include "support.hpp"

namespace shardwise::bench {
namespace {

std::vector<size_t> gpt2_counts() {
  constexpr size_t kWidth = 768;
  std::vector<size_t> counts = {50257 * kWidth, 1024 * kWidth, kWidth, kWidth};
  for (int layer = 0; layer < 12; ++layer) {
    for (const size_t rows : {3 * kWidth, kWidth, 4 * kWidth, 4 * kWidth})
      counts.push_back(rows * kWidth);
    for (const size_t multiple : {1, 1, 3, 1, 1, 1, 4, 1}) counts.push_back(multiple * kWidth);
  }
  return counts;
}

constexpr size_t kElements = 124'439'808;
constexpr size_t kCopyBytes = 16 * kElements;  // Half the traffic of the heaviest kernel.

size_t width_of(sw_dtype dtype) { return dtype == SW_F32 ? 4 : 2; }

// Magnitudes from 1/128 to 1, so that nothing is denormal.
void fill_randomly(char* data, sw_dtype dtype, bool positive) {
  const uint32_t fraction = dtype == SW_F32 ? 23 : dtype == SW_BF16 ? 7 : 10;
  const uint32_t lowest = dtype == SW_F16 ? 8 : 120;
  const size_t width = width_of(dtype);
  constexpr size_t kPeriod = 1 << 20;
  std::minstd_rand random;
  for (size_t i = 0; i < kPeriod; ++i) {
    const uint32_t sign = positive ? 0 : random() % 2;
    const uint32_t bits =
        sign << (8 * width - 1) | ((lowest << fraction) + random() % (7 << fraction));
    std::memcpy(data + i * width, &bits, width);
  }
  for (size_t i = kPeriod; i < kElements; i += kPeriod) {
    std::memcpy(data + i * width, data, std::min(kPeriod, kElements - i) * width);
  }
}

// The tensors for one benchmark.
class Workspace {
 public:
  explicit Workspace(int threads) {
    sw_context_options options = SW_CONTEXT_OPTIONS_INIT;
    options.threads = threads;
    context_ = sw::make_context(&options);
  }

  char* flat(sw_dtype dtype, bool positive = false) {
    char* data = memory_.emplace_back(allocate(kElements * width_of(dtype))).get();
    fill_randomly(data, dtype, positive);
    return data;
  }

  sw_tensor_list* list(sw_dtype dtype, bool positive = false) {
    char* next = flat(dtype, positive);
    std::vector<sw_tensor> tensors;
    for (const size_t count : gpt2_counts()) {
      tensors.push_back({next, count, dtype, 0});
      next += count * width_of(dtype);
    }
    return lists_.emplace_back(sw::make_tensor_list(context_.get(), tensors)).get();
  }

  double norm = 1;
  float loss_scale = 2;
  std::vector<int64_t> steps = std::vector<int64_t>(gpt2_counts().size());

 private:
  sw::Context context_;
  std::vector<std::shared_ptr<char>> memory_;
  std::vector<sw::TensorList> lists_;
};

struct Kernel {
  // Read and written, for each element.
  size_t bytes;
  std::function<sw_status()> run;
};
using Setup = std::function<Kernel(Workspace&, sw_dtype)>;

void copy(size_t bytes, int threads) {
  static const std::array buffers = {allocate(kCopyBytes), allocate(kCopyBytes)};
  [[maybe_unused]] static const void* touched = std::memset(buffers[0].get(), 1, kCopyBytes);
  const size_t each = bytes / threads / 64 * 64;
  const auto part = [=](size_t i) {
    std::memcpy(buffers[1].get() + i * each, buffers[0].get() + i * each, each);
  };
  std::vector<std::jthread> helpers;
  for (int i = 1; i < threads; ++i) helpers.emplace_back(part, i);
  part(0);
}

void measure(benchmark::State& state, const Setup& setup, sw_dtype dtype) {
  const auto threads = static_cast<int>(state.range(0));
  Workspace workspace(threads);
  const Kernel kernel = setup(workspace, dtype);
  const size_t traffic = kernel.bytes * kElements;
  sw::check(kernel.run());
  copy(traffic / 2, threads);
  std::vector<double> ours;
  std::vector<double> copies;
  for ([[maybe_unused]] auto turn : state) {
    ours.push_back(seconds_for([&] { sw::check(kernel.run()); }));
    copies.push_back(seconds_for([&] { copy(traffic / 2, threads); }));
    state.SetIterationTime(ours.back());
  }
  state.counters["GB/s"] = static_cast<double>(traffic) / median(ours) / 1e9;
  state.counters["copy GB/s"] = static_cast<double>(traffic) / median(copies) / 1e9;
  state.counters["% of copy"] = std::round(100 * median(copies) / median(ours));
}

// Between tensors of the benchmark's type and a flat buffer of that type or of fp32.
template <class Call>
Setup moving(Call call, bool flat_is_f32, double scale, bool accumulate, bool writes_flat) {
  return [=](Workspace& w, sw_dtype dtype) {
    const sw_dtype flat_dtype = flat_is_f32 ? SW_F32 : dtype;
    const size_t reread = accumulate ? width_of(writes_flat ? flat_dtype : dtype) : 0;
    return Kernel{width_of(dtype) + width_of(flat_dtype) + reread,
                  [=, list = w.list(dtype), flat = w.flat(flat_dtype)] {
                    return call(list, flat, flat_dtype, scale, accumulate, nullptr);
                  }};
  };
}

Setup norm(double p) {
  return [=](Workspace& w, sw_dtype dtype) {
    return Kernel{width_of(dtype), [=, &w, list = w.list(dtype)] {
                    return sw_norm(list, p, &w.norm, nullptr, nullptr);
                  }};
  };
}

Setup clip(bool by_norm) {
  return [=](Workspace& w, sw_dtype dtype) {
    return Kernel{2 * width_of(dtype), [=, &w, list = w.list(dtype)] {
                    return by_norm ? sw_clip_by_norm(list, &w.norm, 0.9, nullptr)
                                   : sw_clip_by_value(list, 0.5, nullptr);
                  }};
  };
}

// Unscale, clip and update fp32 weights from gradients of the type, and cast to it if it is
// narrower.
Setup update(sw_optimizer optimizer, size_t moments) {
  return [=](Workspace& w, sw_dtype dtype) {
    const bool casts = dtype != SW_F32;
    const sw_update_args args{sizeof args,
                              w.list(SW_F32),
                              w.list(dtype),
                              moments > 0 ? w.list(SW_F32) : nullptr,
                              moments > 1 ? w.list(SW_F32, true) : nullptr,
                              casts ? w.list(dtype) : nullptr,
                              w.steps.data(),
                              &w.norm,
                              &w.loss_scale};
    return Kernel{8 * (1 + moments) + width_of(dtype) * (casts ? 2 : 1), [=] {
                    const sw_clipping clipping{sizeof clipping, 0.25, 0};
                    return sw_update(&args, &optimizer, &clipping, nullptr);
                  }};
  };
}

void register_all() {
  sw_optimizer momentum = SW_SGD_INIT;
  momentum.momentum = 0.9;
  const std::vector<std::pair<std::string, Setup>> kernels = {
      {"flatten", moving(sw_flatten, false, 1, false, true)},
      {"flatten_scale_to_f32", moving(sw_flatten, true, 0.5, false, true)},
      {"flatten_accumulate", moving(sw_flatten, false, 0.5, true, true)},
      {"unflatten", moving(sw_unflatten, false, 1, false, false)},
      {"unflatten_scale_from_f32", moving(sw_unflatten, true, 0.5, false, false)},
      {"norm_2", norm(2)},
      {"norm_1", norm(1)},
      {"norm_inf", norm(HUGE_VAL)},
      {"norm_3", norm(3)},
      {"norm_2.5", norm(2.5)},
      {"clip_by_norm", clip(true)},
      {"clip_by_value", clip(false)},
      {"adamw", update(SW_ADAMW_INIT, 2)},
      {"sgd_momentum", update(momentum, 1)},
      {"sgd", update(SW_SGD_INIT, 0)}};
  const std::map<sw_dtype, const char*> types = {
      {SW_F32, "/f32"}, {SW_BF16, "/bf16"}, {SW_F16, "/f16"}};
  const auto cores = static_cast<int>(std::thread::hardware_concurrency());
  for (const auto& [name, setup] : kernels) {
    for (const auto& [dtype, suffix] : types) {
      auto* entry = benchmark::RegisterBenchmark((name + suffix).c_str(), measure, setup, dtype);
      entry->ArgName("threads")->Arg(1)->UseManualTime()->Iterations(7)->Unit(
          benchmark::kMillisecond);
      if (cores > 1) entry->Arg(cores);
    }
  }
}

}  // namespace
}  // namespace shardwise::bench

int main(int argc, char** argv) {
  benchmark::Initialize(&argc, argv);
  shardwise::bench::register_all();
  benchmark::RunSpecifiedBenchmarks();
  benchmark::Shutdown();
}
