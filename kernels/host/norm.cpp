// Norms and clipping.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/host/norm.cpp"
#include <hwy/foreach_target.h>

#include <hwy/contrib/math/math-inl.h>

#include "kernels/host/meter-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace shardwise::host::HWY_NAMESPACE {

template <NormKind kKind, class Term>
HWY_INLINE double measure(ConstBuffer values, const Term& term) {
  return with_constant(values.dtype, [&](auto dtype) SW_LAMBDA {
    Meter meter;
    for_each_vector(values.count, 0, [&](size_t i, auto width) SW_LAMBDA {
      meter.add(kKind, term(load(element(values.data, i, dtype), dtype, width)));
    });
    return meter.norm(kKind);
  });
}

double norm_of(ConstBuffer values, double p) {
  const auto itself = [](Floats x) SW_LAMBDA { return x; };
  if (norm_kind(p) == NormKind::kOne) return measure<NormKind::kOne>(values, itself);
  if (norm_kind(p) == NormKind::kTwo) return measure<NormKind::kTwo>(values, itself);
  const double largest = measure<NormKind::kMax>(values, itself);
  if (norm_is_largest(largest, p)) return largest;

  const Floats unit = splat(static_cast<float>(largest));
  const Floats exponent = splat(static_cast<float>(std::min(p, 1e30)));
  const double total = measure<NormKind::kOne>(values, [&](Floats x) SW_LAMBDA {
    const Floats ratio = hn::Abs(x) / unit;
    const Floats term = hn::Exp(FloatTag(), exponent * hn::Log(FloatTag(), ratio));
    return choose(ratio == splat(0), splat(0), term);
  });
  return largest * root(total, p);
}

void clip_values(Buffer values, float multiplier, float limit) {
  with_constant(values.dtype, [&](auto dtype) SW_LAMBDA {
    for_each_vector(values.count, 0, [=](size_t i, auto width) SW_LAMBDA {
      void* at = element(values.data, i, dtype);
      store(clip_element(load(at, dtype, width), multiplier, limit), at, dtype, width);
    });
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
