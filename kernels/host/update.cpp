// The optimizers: the second pass of a step.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/host/update.cpp"
#include <hwy/foreach_target.h>

#include "kernels/host/lanes-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace shardwise::host::HWY_NAMESPACE {

// Copies of the new weights are written this many at a time, because stores past the cache pay only
// if they fill whole lines with no other store between them.
constexpr size_t kCopyBatch = 64;

// Returns `master` wherever it rounds to `weight`, which is of type `dtype`, and `weight`
// elsewhere.
HWY_INLINE Floats reconciled(Floats master, Floats weight, Dtype dtype) {
  const Floats rounded = dtype == Dtype::kBF16
                             ? as_floats(round_for_bf16(master) & bits(0xFFFF0000))
                         : dtype == Dtype::kF16 ? from_f16(to_f16(master))
                                                : master;
  return choose(hn::AndNot(hn::IsNaN(master), rounded == weight), master, weight);
}

// Updates a range by one rule. Each type is a Dtype, or a constant where speed matters.
template <Rule kRule, class ParamType, class GradType>
HWY_NOINLINE void update_by(const UpdateRange r, ParamType param_type, GradType grad_type) {
  constexpr Dtype kF32 = Dtype::kF32;
  constexpr bool kHas1 = kRule != Rule::kSgd;
  constexpr bool kHas2 = kRule == Rule::kAdam;
  const auto step = [&](size_t i, auto width) SW_LAMBDA {
    void* param = element(r.params.data, i, param_type);
    Floats weight = load_prefetching(param, param_type, width);
    if (const Dtype type = r.published.dtype; r.published.count > 0) {
      weight = reconciled(weight, load_prefetching(element(r.published.data, i, type), type, width),
                          type);
    }
    Floats moment1 =
        kHas1 ? load_prefetching(element(r.moment1.data, i, kF32), kF32, width) : splat(0);
    Floats moment2 =
        kHas2 ? load_prefetching(element(r.moment2.data, i, kF32), kF32, width) : splat(0);
    const Floats gradient = load_prefetching(element(r.grads.data, i, grad_type), grad_type, width);

    update_element(kRule, r.coefficients, gradient, weight, moment1, moment2);

    store(weight, param, param_type, width);
    if (kHas1) store(moment1, element(r.moment1.data, i, kF32), kF32, width);
    if (kHas2) store(moment2, element(r.moment2.data, i, kF32), kF32, width);
    return weight;
  };
  const auto one_by_one = [&](size_t first, size_t end) SW_LAMBDA {
    for (size_t i = first; i < end; i += kLanes) {
      const Partial part{std::min(kLanes, end - i)};
      const Floats weight = step(i, part);
      for (size_t k = 0; k < r.copies.bases.size(); ++k) {
        store(weight, r.copies.at(k, i), r.copies.dtype, part);
      }
    }
  };

  const size_t count = r.params.count;
  const bool has_copies = !r.copies.bases.empty();
  size_t first =
      has_copies ? std::min(count, peel_count(r.copies.at(0, 0), r.copies.dtype, r.output)) : 0;
  one_by_one(0, first);
  for (; first + kCopyBatch <= count; first += kCopyBatch) {
    alignas(64) std::array<float, kCopyBatch> weights;
    for (size_t run = first; run < first + kCopyBatch; run += kRun) {
      for_run(run, [&](size_t i, auto width)
                       SW_LAMBDA { hn::Store(step(i, width), FloatTag(), &weights[i - first]); });
    }
    for (const void* copy : r.copies.bases) {
      with_constant(r.copies.dtype, [&](auto type) SW_LAMBDA {
        for (size_t i = 0; i < kCopyBatch; i += kLanes) {
          store(hn::Load(FloatTag(), &weights[i]), element(copy, r.copies.offset + first + i, type),
                type, Full(), r.output);
        }
      });
    }
  }
  one_by_one(first, count);
  finish(r.output);
}

template <Rule kRule>
void update_by(const UpdateRange& r) {
  if (r.params.dtype != Dtype::kF32) return update_by<kRule>(r, r.params.dtype, r.grads.dtype);
  with_constant(r.grads.dtype, [&](auto grad_type) SW_LAMBDA {
    update_by<kRule>(r, std::integral_constant<Dtype, Dtype::kF32>(), grad_type);
  });
}

void update_range(const UpdateRange& range) {
  const Rule rule = range.coefficients.rule;
  if (rule == Rule::kAdam) update_by<Rule::kAdam>(range);
  if (rule == Rule::kMomentum) update_by<Rule::kMomentum>(range);
  if (rule == Rule::kSgd) update_by<Rule::kSgd>(range);
}

void reconcile_range(ConstBuffer weights, Buffer master) {
  for_each_vector(master.count, 0, 1, [&](size_t i, auto width) SW_LAMBDA {
    void* at = element(master.data, i, Dtype::kF32);
    const Floats precise = load(at, Dtype::kF32, width);
    const Floats weight = load(element(weights.data, i, weights.dtype), weights.dtype, width);
    store(reconciled(precise, weight, weights.dtype), at, Dtype::kF32, width);
  });
}

}  // namespace shardwise::host::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shardwise::host {

HWY_EXPORT(update_range);
HWY_EXPORT(reconcile_range);

void update(const UpdateRange& range) {
  if (range.coefficients.rule != Rule::kPublish) return HWY_DYNAMIC_DISPATCH(update_range)(range);
  if (range.published.count > 0) reconcile(range.published, range.params);
  const void* params = range.params.data;
  for (size_t k = 0; k < range.copies.bases.size(); ++k) {
    const Buffer into{range.copies.at(k, 0), range.params.count, range.copies.dtype};
    sum({{{&params, 1}, 0, range.params.dtype}, into, {}, range.output});
  }
}

void reconcile(ConstBuffer weights, Buffer master) {
  HWY_DYNAMIC_DISPATCH(reconcile_range)(weights, master);
}

}  // namespace shardwise::host
#endif
