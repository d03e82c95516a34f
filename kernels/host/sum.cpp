// Copies, casts and sums: flatten, unflatten and the first pass of a step.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/host/sum.cpp"
#include <hwy/foreach_target.h>

#include "kernels/host/norm_accumulator-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace shardwise::host::HWY_NAMESPACE {

void copy_past_cache(std::byte* to, const std::byte* from, size_t bytes) {
  constexpr size_t kLine = 64;
  const hn::ScalableTag<uint8_t> tag;
  size_t done = std::min(bytes, -reinterpret_cast<uintptr_t>(to) % kLine);
  std::memcpy(to, from, done);
  for (; done + kLine <= bytes; done += kLine) {
    for (size_t i = done; i < done + kLine; i += hn::Lanes(tag)) {
      hn::Stream(hn::LoadU(tag, reinterpret_cast<const uint8_t*>(from + i)), tag,
                 reinterpret_cast<uint8_t*>(to + i));
    }
  }
  std::memcpy(to + done, from + done, bytes - done);
  finish(Output::kPastCache);
}

// Rounds a sum to bf16. If there is a carry, that is added first, and then gets what is left.
template <class Width>
HWY_INLINE Floats round_and_carry(Floats total, void* carry, size_t index, Width width) {
  constexpr Dtype kType = Dtype::kBF16;
  if (carry != nullptr) total += load_prefetching(element(carry, index, kType), kType, width);
  const Floats rounded =
      choose(hn::IsNaN(total), total, as_floats(round_for_bf16(total) & bits(0xFFFF0000)));
  if (carry != nullptr) store(total - rounded, element(carry, index, kType), kType, width);
  return rounded;
}

// Runs a sum with constant types. kPlain means one source, no copies and no norm.
template <Dtype kFrom, Dtype kTo, bool kPlain>
double sum_as(SumRange r) {
  r.sources.dtype = kFrom;
  r.copies.dtype = kTo;
  // What is accumulated into has been read into the cache already.
  const Output output = r.scale_add.accumulate ? Output::kToCache : r.output;
  // A norm's order of summation must not depend on an address.
  const size_t peeled = r.measure == NormKind::kNone ? peel_count(r.into.data, kTo, output) : 0;
  const std::byte* first = r.sources.at(0, 0);
  NormAccumulator accumulator;
  for_each_vector(r.into.count, peeled, kPlain ? 2 : 1, [&](size_t i, auto width) SW_LAMBDA {
    Floats total = load_prefetching(element(first, i, kFrom), kFrom, width);
    for (size_t k = 1; !kPlain && k < r.sources.bases.size(); ++k) {
      total += load_prefetching(r.sources.at(k, i), kFrom, width);
    }
    total *= splat(r.scale_add.scale);
    void* to = element(r.into.data, i, kTo);
    if (r.scale_add.accumulate) total += load_prefetching(to, kTo, width);
    if constexpr (!kPlain && kTo == Dtype::kBF16) total = round_and_carry(total, r.carry, i, width);
    store(total, to, kTo, width, output);
    for (size_t k = 0; !kPlain && k < r.copies.bases.size(); ++k) {
      store(total, r.copies.at(k, i), kTo, width, r.output);
    }
    if constexpr (!kPlain) accumulator.add(r.measure, total);
  });
  finish(r.output);
  return accumulator.norm(r.measure);
}

// Adds scaled bf16 values to bf16 values, two in each lane. Returns how many elements it has done.
size_t accumulate_pairs(const void* from, Buffer into, float scale) {
  constexpr Dtype kPair = Dtype::kF32;
  const auto scale_add = [=](Floats x, Floats old) SW_LAMBDA { return x * splat(scale) + old; };
  for_each_vector(into.count / 2, 0, 2, [=](size_t i, auto width) SW_LAMBDA {
    void* to = element(into.data, i, kPair);
    const Floats x = load_prefetching(element(from, i, kPair), kPair, width);
    store(on_bf16_pairs(scale_add, x, load_prefetching(to, kPair, width)), to, kPair, width);
  });
  return into.count / 2 * 2;
}

double sum_range(SumRange range) {
  if (range.is_plain() && range.scale_add.accumulate && range.sources.dtype == Dtype::kBF16 &&
      range.into.dtype == Dtype::kBF16) {
    const size_t done = accumulate_pairs(range.sources.at(0, 0), range.into, range.scale_add.scale);
    range.sources.offset += done;
    range.into = range.into.slice(done, range.into.count - done);
  }
  return with_constant(range.sources.dtype, [&](auto from) SW_LAMBDA {
    constexpr Dtype kFrom = decltype(from)::value;
    if (!range.is_plain()) {
      return range.into.dtype == Dtype::kF32 ? sum_as<kFrom, Dtype::kF32, false>(range)
                                             : sum_as<kFrom, Dtype::kBF16, false>(range);
    }
    return with_constant(range.into.dtype, [&](auto to) SW_LAMBDA {
      return sum_as<kFrom, decltype(to)::value, true>(range);
    });
  });
}

const char* target_name() { return hwy::TargetName(HWY_TARGET); }

}  // namespace shardwise::host::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shardwise::host {

HWY_EXPORT(copy_past_cache);
HWY_EXPORT(sum_range);
HWY_EXPORT(target_name);

void copy(void* to, const void* from, size_t bytes, Output output) {
  if (bytes == 0 || to == from) return;
  if (output == Output::kToCache) {
    std::memcpy(to, from, bytes);
    return;
  }
  HWY_DYNAMIC_DISPATCH(copy_past_cache)
  (static_cast<std::byte*>(to), static_cast<const std::byte*>(from), bytes);
}

double sum(const SumRange& range) {
  if (!range.is_plain() || !range.scale_add.is_copy(range.sources.dtype, range.into.dtype)) {
    return HWY_DYNAMIC_DISPATCH(sum_range)(range);
  }
  copy(range.into.data, range.sources.at(0, 0), range.into.bytes(), range.output);
  return 0;
}

const char* instruction_set() { return HWY_DYNAMIC_DISPATCH(target_name)(); }

}  // namespace shardwise::host
#endif
