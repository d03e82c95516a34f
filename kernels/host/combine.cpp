// The vector loops that reduce buffers for the collectives on the host.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/host/combine.cpp"
#include <hwy/foreach_target.h>

#include "kernels/accumulator.hpp"
#include "kernels/host/lanes-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace shardwise::host::HWY_NAMESPACE {

// Combines kVectors vectors at a time, which share the cost of walking the lists of pointers.
template <Dtype kDtype, size_t kVectors, class Width>
HWY_INLINE void combine_vectors(const Combination& c, Op op, size_t first, Width width,
                                Output output) {
  Floats totals[kVectors];  // On Arm, std::array cannot construct vectors.
  const auto each_vector = [&](const void* buffer, const auto& step) SW_LAMBDA {
#pragma GCC unroll 4
    for (size_t i = 0; i < kVectors; ++i) {
      step(totals[i], element(buffer, first + i * kLanes, kDtype));
    }
  };
  each_vector(c.sources[0], [&](Floats& total, const void* from)
                                SW_LAMBDA { total = load(from, kDtype, width); });
  for (const void* source : c.sources.subspan(1)) {
    each_vector(source, [&](Floats& total, const void* from) SW_LAMBDA {
      total = combine_elements(op, total, load(from, kDtype, width));
    });
  }
  if (op == Op::kAvg) {
    for (Floats& total : totals) total /= splat(static_cast<float>(c.ranks));
  }
  if (c.scale != 1) {
    for (Floats& total : totals) total *= splat(static_cast<float>(c.scale));
  }
  for (const void* result : c.results) {
    each_vector(result,
                [&](Floats total, void* to) SW_LAMBDA { store(total, to, kDtype, width, output); });
  }
}

template <Dtype kDtype>
HWY_INLINE void combine_floats(const Combination c, Op op, size_t first, size_t count,
                               Output output) {
  const size_t end = first + count;
  const size_t peeled =
      std::min(count, peel_count(element(c.results[0], first, kDtype), kDtype, output));
  size_t last = first + peeled;
  for (; last + 4 * kLanes <= end; last += 4 * kLanes) {
    combine_vectors<kDtype, 4>(c, op, last, Full(), output);
  }
  for (auto [i, stop] : {std::pair(first, first + peeled), std::pair(last, end)}) {
    for (; i + kLanes <= stop; i += kLanes) combine_vectors<kDtype, 1>(c, op, i, Full(), output);
    if (i < stop) combine_vectors<kDtype, 1>(c, op, i, Partial{stop - i}, output);
  }
  finish(output);
}

// Combines the types that are not trainable. It takes a block that fits in the first-level
// cache, in simple loops that the compiler vectorizes.
template <class T, class Accumulator>
void combine_plain(const Combination& c, size_t first, size_t count) {
  const Op op = c.op;
  std::array<Accumulator, 512> totals;
  for (size_t at = first; at < first + count; at += totals.size()) {
    const size_t n = std::min(totals.size(), first + count - at);
    const T* own = static_cast<const T*>(c.sources[0]) + at;
    // NOLINTNEXTLINE(bugprone-signed-char-misuse): an int8_t is a number here.
    for (size_t i = 0; i < n; ++i) totals[i] = static_cast<Accumulator>(own[i]);
    for (const void* source : c.sources.subspan(1)) {
      const T* values = static_cast<const T*>(source) + at;
      for (size_t i = 0; i < n; ++i) {
        totals[i] = combine_elements(op, totals[i], static_cast<Accumulator>(values[i]));
      }
    }
    for (size_t i = 0; (op == Op::kAvg || c.scale != 1) && i < n; ++i) {
      totals[i] = finish_total(totals[i], op, c.ranks, c.scale);
    }
    for (void* result : c.results) {
      T* to = static_cast<T*>(result) + at;
      for (size_t i = 0; i < n; ++i) to[i] = static_cast<T>(totals[i]);
    }
  }
}

void combine_range(const Combination& c, size_t first, size_t count, Output output) {
  if (!is_trainable(c.dtype)) {
    return with_accumulator(c.dtype, c.op, [&]<class T, class Accumulator>() {
      combine_plain<T, Accumulator>(c, first, count);
    });
  }
  with_constant(c.dtype, [&](auto dtype) SW_LAMBDA {
    constexpr Dtype kDtype = decltype(dtype)::value;
    if (c.op == Op::kSum) return combine_floats<kDtype>(c, Op::kSum, first, count, output);
    combine_floats<kDtype>(c, c.op, first, count, output);
  });
}

}  // namespace shardwise::host::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shardwise::host {

HWY_EXPORT(combine_range);

void combine(const Combination& combination, size_t first, size_t count, Output output) {
  HWY_DYNAMIC_DISPATCH(combine_range)(combination, first, count, output);
}

}  // namespace shardwise::host
#endif
