// The reductions of collectives.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/host/combine.cpp"
#include <hwy/foreach_target.h>

#include "kernels/accumulator.hpp"
#include "kernels/host/lanes-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace shardwise::host::HWY_NAMESPACE {

template <Dtype kDtype>
HWY_INLINE void combine_floats(const Combination c, Op op, size_t first, size_t count,
                               Output output) {
  const Ranges sources{c.sources, first, kDtype};
  const Ranges results{c.results, first, kDtype};
  const std::byte* source0 = sources.at(0, 0);
  std::byte* result0 = results.at(0, 0);
  const Floats ranks = splat(static_cast<float>(c.ranks));
  for_each_vector(count, lead_in(result0, kDtype, output), 1, [&](size_t i, auto width) SW_LAMBDA {
    Floats total = load(element(source0, i, kDtype), kDtype, width);
    for (size_t k = 1; k < c.sources.size(); ++k) {
      total = combine_elements(op, total, load(sources.at(k, i), kDtype, width));
    }
    if (op == Op::kAvg) total /= ranks;
    store(total, element(result0, i, kDtype), kDtype, width, output);
    for (size_t k = 1; k < c.results.size(); ++k) {
      store(total, results.at(k, i), kDtype, width, output);
    }
  });
  finish(output);
}

// Simple loops over a block in the first-level cache, which the compiler vectorizes.
template <class T, class Accumulator>
void combine_plain(const Combination& c, size_t first, size_t count) {
  const Op op = c.op;
  std::array<Accumulator, 512> totals;
  for (size_t at = first; at < first + count; at += totals.size()) {
    const size_t n = std::min(totals.size(), first + count - at);
    std::copy_n(static_cast<const T*>(c.sources[0]) + at, n, totals.begin());
    for (const void* source : c.sources.subspan(1)) {
      const T* values = static_cast<const T*>(source) + at;
      for (size_t i = 0; i < n; ++i) {
        totals[i] = combine_elements<Accumulator>(op, totals[i], values[i]);
      }
    }
    for (size_t i = 0; op == Op::kAvg && i < n; ++i) totals[i] /= c.ranks;
    for (void* result : c.results) std::copy_n(totals.begin(), n, static_cast<T*>(result) + at);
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
