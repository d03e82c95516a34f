// The optimizers: the second pass of a step.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/host/update.cpp"
#include <hwy/foreach_target.h>

#include "kernels/host/lanes-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace shardwise::host::HWY_NAMESPACE {

// There is so much memory traffic per step that branching on the types in the loop costs nothing.
template <Rule kRule>
void update_by(const UpdateRange r) {
  const bool has_copies = !r.copies.bases.empty();
  const size_t lead = has_copies ? lead_in(r.copies.at(0, 0), r.copies.dtype, r.output) : 0;
  for_each_vector(r.params.count, lead, [&](size_t i, auto width) SW_LAMBDA {
    constexpr Dtype kF32 = Dtype::kF32;
    constexpr bool kHas1 = kRule != Rule::kSgd;
    constexpr bool kHas2 = kRule == Rule::kAdam;
    void* param = element(r.params.data, i, r.params.dtype);
    Floats weight = load(param, r.params.dtype, width);
    Floats moment1 = kHas1 ? load(element(r.moment1.data, i, kF32), kF32, width) : splat(0);
    Floats moment2 = kHas2 ? load(element(r.moment2.data, i, kF32), kF32, width) : splat(0);
    const Floats gradient = load(element(r.grads.data, i, r.grads.dtype), r.grads.dtype, width);

    update_element(kRule, r.coefficients, gradient, weight, moment1, moment2);

    store(weight, param, r.params.dtype, width);
    if (kHas1) store(moment1, element(r.moment1.data, i, kF32), kF32, width);
    if (kHas2) store(moment2, element(r.moment2.data, i, kF32), kF32, width);
    for (size_t k = 0; k < r.copies.bases.size(); ++k) {
      store(weight, r.copies.at(k, i), r.copies.dtype, width, r.output);
    }
  });
  finish(r.output);
}

void update_range(const UpdateRange& range) {
  const Rule rule = range.coefficients.rule;
  if (rule == Rule::kAdam) update_by<Rule::kAdam>(range);
  if (rule == Rule::kMomentum) update_by<Rule::kMomentum>(range);
  if (rule == Rule::kSgd) update_by<Rule::kSgd>(range);
}

}  // namespace shardwise::host::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shardwise::host {

HWY_EXPORT(update_range);

void update(const UpdateRange& range) { HWY_DYNAMIC_DISPATCH(update_range)(range); }

}  // namespace shardwise::host
#endif
