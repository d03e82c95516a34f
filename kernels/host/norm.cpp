// The host's vector loops for norms and clipping. kernels/norm_math.hpp explains the algorithm.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/host/norm.cpp"
#include <hwy/foreach_target.h>

#include <hwy/contrib/math/math-inl.h>

#include "kernels/host/norm_accumulator-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace shardwise::host::HWY_NAMESPACE {

template <NormKind kKind, class Add>
HWY_INLINE double measure(ConstBuffer values, const Add& add) {
  return with_constant(values.dtype, [&](auto dtype) SW_LAMBDA {
    NormAccumulator accumulator;
    for_each_vector(values.count, 0, 4, [&](size_t i, auto width) SW_LAMBDA {
      const void* from = element(values.data, i, dtype);
      prefetch(from, width);
      add(accumulator, from, dtype, width);
    });
    return accumulator.norm(kKind);
  });
}

template <NormKind kKind>
HWY_INLINE double measure(ConstBuffer values) {
  return measure<kKind>(values, [](NormAccumulator& accumulator, auto... at)
                                    SW_LAMBDA { accumulator.add(kKind, at...); });
}

HWY_INLINE Floats by_multiplying(Floats x, int exponent) {
  Floats result = x;
  for (int i = 1; i < exponent; ++i) result *= x;
  return result;
}

HWY_INLINE Floats by_logarithm(Floats x, float exponent) {
  const Floats result = hn::Exp(FloatTag(), splat(exponent) * hn::Log(FloatTag(), x));
  return choose(x == splat(0), splat(0), result);
}

double norm_of(ConstBuffer values, double p) {
  if (norm_kind(p) == NormKind::kOne) return measure<NormKind::kOne>(values);
  if (norm_kind(p) == NormKind::kTwo) return measure<NormKind::kTwo>(values);
  const double largest = measure<NormKind::kMax>(values);
  if (norm_is_largest(largest, p)) return largest;

  const Floats unit = splat(static_cast<float>(largest));
  const auto sum_of = [&](const auto& raise, auto exponent) SW_LAMBDA {
    return measure<NormKind::kOne>(values, [&](NormAccumulator& accumulator, auto... at) SW_LAMBDA {
      accumulator.add(NormKind::kOne, raise(hn::Abs(load(at...)) / unit, exponent));
    });
  };
  const double total = p <= 8 && p == std::floor(p)
                           ? sum_of(by_multiplying, static_cast<int>(p))
                           : sum_of(by_logarithm, static_cast<float>(std::min(p, 1e30)));
  return largest * root(total, p);
}

template <class Type, class Change>
HWY_INLINE void change_each(void* data, size_t count, Type dtype, const Change& change) {
  for_each_vector(count, 0, 4, [=](size_t i, auto width) SW_LAMBDA {
    void* at = element(data, i, dtype);
    store(change(load_prefetching(at, dtype, width)), at, dtype, width);
  });
}

template <class Change>
HWY_INLINE void change_pairs(void* data, size_t pairs, const Change& change) {
  change_each(data, pairs, std::integral_constant<Dtype, Dtype::kF32>(),
              [=](Floats x) SW_LAMBDA { return on_bf16_pairs(change, x); });
}

void clip_values(Buffer values, float multiplier, float limit) {
  if (values.dtype == Dtype::kBF16 && (multiplier == 1 || limit == HUGE_VALF)) {
    const size_t pairs = values.count / 2;
    if (multiplier == 1) {
      change_pairs(values.data, pairs, [=](Floats x) SW_LAMBDA { return clamp(x, limit); });
    } else {
      change_pairs(values.data, pairs, [=](Floats x) SW_LAMBDA { return x * splat(multiplier); });
    }
    values = values.slice(2 * pairs, values.count % 2);
  }
  with_constant(values.dtype, [&](auto dtype) SW_LAMBDA {
    change_each(values.data, values.count, dtype,
                [=](Floats x) SW_LAMBDA { return clip_element(x, multiplier, limit); });
  });
}

}  // namespace shardwise::host::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shardwise::host {

HWY_EXPORT(norm_of);
HWY_EXPORT(clip_values);

double norm(ConstBuffer values, double p) { return HWY_DYNAMIC_DISPATCH(norm_of)(values, p); }

void clip(Buffer values, float multiplier, float limit) {
  HWY_DYNAMIC_DISPATCH(clip_values)(values, multiplier, limit);
}

}  // namespace shardwise::host
#endif
