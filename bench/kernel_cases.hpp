// The kernels that are timed on each device, and their tensors. All run on the null stream.
#pragma once

#include <array>
#include <cmath>
#include <cstring>
#include <functional>
#include <numeric>
#include <random>
#include <string>

#include "gpt2.hpp"
#include "shardwise/shardwise.hpp"

namespace shardwise::bench {

inline size_t width_of(sw_dtype dtype) { return dtype == SW_F32 ? 4 : 2; }

// Magnitudes from 1/128 to 1, so that nothing is denormal.
inline std::vector<char> random_elements(size_t count, sw_dtype dtype, bool positive) {
  const uint32_t fraction = dtype == SW_F32 ? 23 : dtype == SW_BF16 ? 7 : 10;
  const uint32_t lowest = dtype == SW_F16 ? 8 : 120;
  const size_t width = width_of(dtype);
  std::vector<char> bytes(count * width);
  std::minstd_rand random;
  for (size_t i = 0; i < count; ++i) {
    const uint32_t sign = positive ? 0 : random() % 2;
    const uint32_t bits =
        sign << (8 * width - 1) | ((lowest << fraction) + random() % (7 << fraction));
    std::memcpy(&bytes[i * width], &bits, width);
  }
  return bytes;
}

struct DeviceMemory {
  sw_device device;
  std::shared_ptr<char> (*allocate)(size_t bytes);
  void (*write)(void* to, const void* from, size_t bytes);

  std::shared_ptr<char> random(size_t count, sw_dtype dtype, bool positive = false) const {
    const size_t bytes = count * width_of(dtype);
    const std::vector<char> period =
        random_elements(std::min<size_t>(count, 1 << 20), dtype, positive);
    std::shared_ptr<char> data = allocate(bytes);
    for (size_t at = 0; at < bytes; at += period.size()) {
      write(data.get() + at, period.data(), std::min(period.size(), bytes - at));
    }
    return data;
  }
};

// The tensors for one benchmark.
class Workspace {
 public:
  Workspace(const DeviceMemory& memory, std::vector<size_t> counts, int threads = 0)
      : elements(std::accumulate(counts.begin(), counts.end(), size_t{0})),
        source_(memory),
        counts_(std::move(counts)) {
    sw_context_options options = SW_CONTEXT_OPTIONS_INIT;
    options.device = memory.device;
    options.threads = threads;
    context_ = sw::make_context(&options);
    norm = copy_of(std::vector<double>{1});
    loss_scale = copy_of(std::vector<float>{2});
    steps = copy_of(std::vector<int64_t>(counts_.size()));
  }

  char* flat(sw_dtype dtype, bool positive = false) {
    return memory_.emplace_back(source_.random(elements, dtype, positive)).get();
  }

  sw_tensor_list* list(sw_dtype dtype, bool positive = false) {
    char* next = flat(dtype, positive);
    std::vector<sw_tensor> tensors;
    for (const size_t count : counts_) {
      tensors.push_back({next, count, dtype, 0});
      next += count * width_of(dtype);
    }
    return lists_.emplace_back(sw::make_tensor_list(context_.get(), tensors)).get();
  }

  size_t elements;
  double* norm;
  float* loss_scale;
  int64_t* steps;

 private:
  template <class T>
  T* copy_of(const std::vector<T>& values) {
    char* data = memory_.emplace_back(source_.allocate(values.size() * sizeof(T))).get();
    source_.write(data, values.data(), values.size() * sizeof(T));
    return reinterpret_cast<T*>(data);
  }

  DeviceMemory source_;
  std::vector<size_t> counts_;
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

inline Setup norm(double p) {
  return [=](Workspace& w, sw_dtype dtype) {
    return Kernel{width_of(dtype), [=, &w, list = w.list(dtype)] {
                    return sw_norm(list, p, w.norm, nullptr, nullptr);
                  }};
  };
}

inline Setup clip(bool by_norm) {
  return [=](Workspace& w, sw_dtype dtype) {
    return Kernel{2 * width_of(dtype), [=, &w, list = w.list(dtype)] {
                    return by_norm ? sw_clip_by_norm(list, w.norm, 0.9, nullptr)
                                   : sw_clip_by_value(list, 0.5, nullptr);
                  }};
  };
}

// Unscale, clip and update fp32 weights from gradients of the type, and cast to it if it is
// narrower.
inline Setup update(sw_optimizer optimizer, size_t moments) {
  return [=](Workspace& w, sw_dtype dtype) {
    const bool casts = dtype != SW_F32;
    const sw_update_args args{sizeof args,
                              w.list(SW_F32),
                              w.list(dtype),
                              moments > 0 ? w.list(SW_F32) : nullptr,
                              moments > 1 ? w.list(SW_F32, true) : nullptr,
                              casts ? w.list(dtype) : nullptr,
                              w.steps,
                              w.norm,
                              w.loss_scale};
    return Kernel{8 * (1 + moments) + width_of(dtype) * (casts ? 2 : 1), [=] {
                    const sw_clipping clipping{sizeof clipping, 0.25, 0};
                    return sw_update(&args, &optimizer, &clipping, nullptr);
                  }};
  };
}

inline std::vector<std::pair<std::string, Setup>> kernel_cases() {
  sw_optimizer momentum = SW_SGD_INIT;
  momentum.momentum = 0.9;
  return {{"flatten", moving(sw_flatten, false, 1, false, true)},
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
}

inline constexpr std::array<std::pair<sw_dtype, const char*>, 3> kTypes = {
    {{SW_F32, "/f32"}, {SW_BF16, "/bf16"}, {SW_F16, "/f16"}}};

}  // namespace shardwise::bench
