// The kernels that are timed on each device, and their tensors. All run on the null stream.
#pragma once

#include <algorithm>
#include <array>
#include <functional>
#include <numeric>
#include <string>

#include "elements.hpp"
#include "gpt2.hpp"
#include "support.hpp"

namespace shardwise::bench {

// Random elements repeat after this many.
constexpr size_t kPeriod = 1 << 20;

struct DeviceMemory {
  sw_device device;
  std::shared_ptr<char> (*allocate)(size_t bytes);
  void (*write)(void* to, const void* from, size_t bytes);

  std::shared_ptr<char> random(size_t count, sw_dtype dtype, bool positive, unsigned seed) const {
    const size_t bytes = count * width_of(dtype);
    const std::vector<char> period =
        random_elements(std::min(count, kPeriod), dtype, positive, seed);
    std::shared_ptr<char> data = allocate(bytes);
    for (size_t at = 0; at < bytes; at += period.size()) {
      write(data.get() + at, period.data(), std::min(period.size(), bytes - at));
    }
    return data;
  }
};

inline constexpr DeviceMemory kHost{
    SW_DEVICE_HOST, allocate,
    [](void* to, const void* from, size_t n) { std::memcpy(to, from, n); }};

// Tensors that lie end to end.
struct Tensors : Elements {
  sw_tensor_list* list;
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

  Tensors tensors(sw_dtype dtype, bool positive = false) {
    char* data =
        memory_.emplace_back(source_.random(elements, dtype, positive, lists_.size())).get();
    std::vector<sw_tensor> all;
    for (size_t offset = 0; const size_t count : counts_) {
      all.push_back({data + offset * width_of(dtype), count, dtype, 0});
      offset += count;
    }
    return {{data, dtype}, lists_.emplace_back(sw::make_tensor_list(context_.get(), all)).get()};
  }

  sw_context* context() const { return context_.get(); }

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
  double bytes;
  std::function<sw_status()> run;
  // On the host: where the result goes, and before the first run what an element of it will be.
  // A norm has only the workspace's `norm`.
  Elements result;
  std::function<double(size_t)> expected;
  // For a codec: how far off an element may be, and what turns the records into the result.
  double tolerance = 0;
  std::function<sw_status()> decode = [] { return SW_OK; };

  size_t traffic(size_t elements) const {
    return std::llround(bytes * static_cast<double>(elements));
  }
};
using Setup = std::function<Kernel(Workspace&, sw_dtype)>;

// Between tensors of the benchmark's type and a flat buffer of that type or of fp32.
template <class Call>
Setup moving(Call call, bool flat_is_f32, double scale, bool accumulate, bool writes_flat) {
  return [=](Workspace& w, sw_dtype dtype) {
    const Tensors tensors = w.tensors(dtype);
    const Elements flat = w.tensors(flat_is_f32 ? SW_F32 : dtype);
    const Elements from = writes_flat ? tensors : flat;
    const Elements to = writes_flat ? flat : tensors;
    return Kernel{
        static_cast<double>(width_of(from.dtype) + width_of(to.dtype) * (accumulate ? 2 : 1)),
        [=] { return call(tensors.list, flat.data, flat.dtype, scale, accumulate, nullptr); }, to,
        [=](size_t i) { return scale * from[i] + (accumulate ? to[i] : 0); }};
  };
}

inline double norm_of(Elements values, size_t count, double p) {
  double total = 0;
  for (size_t i = 0; i < std::min(count, kPeriod); ++i) {
    const double magnitude = std::abs(values[i]);
    const size_t repeats = (count - i - 1) / kPeriod + 1;
    total = p == HUGE_VAL ? std::max(total, magnitude)
                          : total + static_cast<double>(repeats) * std::pow(magnitude, p);
  }
  return p == HUGE_VAL ? total : std::pow(total, 1 / p);
}

inline Setup norm(double p) {
  return [=](Workspace& w, sw_dtype dtype) {
    const Tensors tensors = w.tensors(dtype);
    return Kernel{static_cast<double>(width_of(dtype)),
                  [=, &w] { return sw_norm(tensors.list, p, w.norm, nullptr, nullptr); },
                  {},
                  [=, &w](size_t /*index*/) { return norm_of(tensors, w.elements, p); }};
  };
}

inline Setup clip(bool by_norm) {
  return [=](Workspace& w, sw_dtype dtype) {
    const Tensors tensors = w.tensors(dtype);
    return Kernel{
        static_cast<double>(2 * width_of(dtype)),
        [=, &w] {
          return by_norm ? sw_clip_by_norm(tensors.list, w.norm, 0.9, nullptr)
                         : sw_clip_by_value(tensors.list, 0.5, nullptr);
        },
        tensors,
        [=](size_t i) { return by_norm ? 0.9 * tensors[i] : std::clamp(tensors[i], -0.5F, 0.5F); }};
  };
}

// Unscale, clip and update fp32 weights from gradients of the type, and cast to it if it is
// narrower.
inline Setup update(sw_optimizer optimizer, size_t moments) {
  return [=](Workspace& w, sw_dtype dtype) {
    const bool casts = dtype != SW_F32;
    const Tensors params = w.tensors(SW_F32);
    const Tensors grads = w.tensors(dtype);
    const Tensors moment1 = moments > 0 ? w.tensors(SW_F32) : Tensors{};
    const Tensors moment2 = moments > 1 ? w.tensors(SW_F32, true) : Tensors{};
    const sw_update_args args{sizeof args,  params.list,  grads.list,
                              moment1.list, moment2.list, casts ? w.tensors(dtype).list : nullptr,
                              w.steps,      w.norm,       w.loss_scale};
    return Kernel{static_cast<double>(8 * (1 + moments) + width_of(dtype) * (casts ? 2 : 1)),
                  [=] {
                    const sw_clipping clipping{sizeof clipping, 0.25, 0};
                    return sw_update(&args, &optimizer, &clipping, nullptr);
                  },
                  params,
                  [=](size_t i) {
                    const double grad = grads[i] / 4;  // The scale and the clipping each halve it.
                    return stepped(optimizer, params[i], grad, moments > 0 ? moment1[i] : 0,
                                   moments > 1 ? moment2[i] : 0);
                  }};
  };
}

// The values are at most 1, so half a code's step is at most `tolerance`.
inline Setup coding(sw_codec codec, double tolerance, bool encodes) {
  return [=](Workspace& w, sw_dtype dtype) {
    const Elements values = w.tensors(dtype);
    const Elements result = w.tensors(dtype);
    char* records = w.tensors(SW_BF16).data;
    const std::function encode = [=, &w] {
      return sw_encode(w.context(), values.data, w.elements, dtype, codec, records, nullptr);
    };
    const std::function decode = [=, &w] {
      return sw_decode(w.context(), result.data, w.elements, dtype, codec, records, nullptr);
    };
    size_t record_bytes = 0;
    sw::check(sw_encoded_bytes(codec, 64, &record_bytes));
    if (!encodes) sw::check(encode());
    return Kernel{static_cast<double>(64 * width_of(dtype) + record_bytes) / 64,
                  encodes ? encode : decode,
                  result,
                  [=](size_t i) { return values[i]; },
                  tolerance,
                  decode};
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
          {"sgd", update(SW_SGD_INIT, 0)},
          {"encode_int8", coding(SW_CODEC_INT8, 0.5 / 127, true)},
          {"decode_int8", coding(SW_CODEC_INT8, 0.5 / 127, false)},
          {"encode_int4", coding(SW_CODEC_INT4, 0.5 / 7, true)},
          {"decode_int4", coding(SW_CODEC_INT4, 0.5 / 7, false)}};
}

inline constexpr std::array kTypes = {SW_F32, SW_BF16, SW_F16};

}  // namespace shardwise::bench
