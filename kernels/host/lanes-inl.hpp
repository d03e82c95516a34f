// Vectors of floats, and how they move to and from memory of each type. Highway includes this once
// per instruction set.
#if defined(SW_KERNELS_HOST_LANES_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef SW_KERNELS_HOST_LANES_INL
#undef SW_KERNELS_HOST_LANES_INL
#else
#define SW_KERNELS_HOST_LANES_INL
#endif

#include <hwy/cache_control.h>
#include <hwy/highway.h>

#include <cstring>

#include "kernels/host/loops.hpp"

#undef SW_IS_X86
#define SW_IS_X86 (HWY_TARGET == HWY_AVX3 || HWY_TARGET == HWY_AVX2)
#undef SW_LAMBDA
#define SW_LAMBDA HWY_ATTR __attribute__((always_inline))

HWY_BEFORE_NAMESPACE();
namespace shardwise::host::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

using FloatTag = hn::ScalableTag<float>;
using BitsTag = hn::RebindToUnsigned<FloatTag>;
using HalfTag = hn::Rebind<uint16_t, FloatTag>;
using Floats = hn::Vec<FloatTag>;
using Bits = hn::Vec<BitsTag>;
using Halves = hn::Vec<HalfTag>;
constexpr size_t kLanes = hn::MaxLanes(FloatTag());

HWY_INLINE Floats splat(float x) { return hn::Set(FloatTag(), x); }
HWY_INLINE Floats square_root(Floats x) { return hn::Sqrt(x); }
HWY_INLINE Floats choose(hn::Mask<FloatTag> mask, Floats yes, Floats no) {
  return hn::IfThenElse(mask, yes, no);
}
template <class T>
HWY_INLINE T choose(bool condition, T yes, T no) {
  return condition ? yes : no;
}

#if SW_IS_X86  // Its minimum and maximum give their second operand if that is NaN.
HWY_INLINE Floats clamp(Floats x, float limit) {
  return hn::Max(splat(-limit), hn::Min(splat(limit), x));
}
#else
HWY_INLINE Floats clamp(Floats x, float limit) {
  return choose(splat(limit) < hn::Abs(x), hn::CopySign(splat(limit), x), x);
}
#endif

#define SW_ELEMENT HWY_INLINE
#include "kernels/element_math.inl"
#undef SW_ELEMENT

HWY_INLINE Bits bits(uint32_t x) { return hn::Set(BitsTag(), x); }
HWY_INLINE Bits as_bits(Floats x) { return hn::BitCast(BitsTag(), x); }
HWY_INLINE Floats as_floats(Bits x) { return hn::BitCast(FloatTag(), x); }
HWY_INLINE Bits choose(hn::Mask<FloatTag> mask, Bits yes, Bits no) {
  return hn::IfThenElse(hn::RebindMask(BitsTag(), mask), yes, no);
}
HWY_INLINE Halves low_halves(Bits x) { return hn::TruncateTo(HalfTag(), x); }

#if HWY_TARGET == HWY_AVX2  // One shuffle does the work of a shift and of a change of width.

HWY_INLINE Floats load_bf16(const uint16_t* from) {
  const auto pairs = hn::LoadDup128(hn::Repartition<uint16_t, FloatTag>(), from);
  const Bits places = hn::Iota(BitsTag(), 0) * bits(0x02020000) + bits(0x01008080);
  return as_floats(hn::TableLookupBytesOr0(hn::BitCast(BitsTag(), pairs), places));
}
HWY_INLINE Halves high_halves(Bits x) {
  const Bits odd = hn::OddEven(bits(0x0F0E0B0A), bits(0x07060302));
  return {_mm256_castsi256_si128(_mm256_permute4x64_epi64(hn::TableLookupBytes(x, odd).raw, 8))};
}

#else

HWY_INLINE Floats load_bf16(const uint16_t* from) {
  return as_floats(hn::ShiftLeft<16>(hn::PromoteTo(BitsTag(), hn::LoadU(HalfTag(), from))));
}
HWY_INLINE Halves high_halves(Bits x) { return low_halves(hn::ShiftRight<16>(x)); }

#endif

// Rounds so that the high halves are the nearest bf16 values, unless `x` is a NaN that no bf16
// holds.
HWY_INLINE Bits round_for_bf16(Floats x) {
  return as_bits(x) + bits(0x7FFF) + (hn::ShiftRight<16>(as_bits(x)) & bits(1));
}

// Applies `compute` to bf16 values that stay packed, two in each lane. That is quicker than
// widening and narrowing them. Arithmetic on them gives no other NaN than a bf16 holds.
template <class Compute, class... Pairs>
HWY_INLINE Floats on_bf16_pairs(const Compute& compute, Pairs... pairs) {
  const Bits high = bits(0xFFFF0000);
  const Bits even = round_for_bf16(compute(as_floats(hn::ShiftLeft<16>(as_bits(pairs)))...));
  const Bits odd = round_for_bf16(compute(as_floats(as_bits(pairs) & high)...));
  return as_floats(hn::ShiftRight<16>(even) | (odd & high));
}

// Rounds to the nearest bf16. Highway's own conversion truncates in some versions.
HWY_INLINE Halves to_bf16(Floats x) {
  return high_halves(choose(hn::IsNaN(x), bits(0x7FFFFFFF), round_for_bf16(x)));
}

#if SW_IS_X86

using F16Tag = hn::Rebind<hwy::float16_t, FloatTag>;
HWY_INLINE Floats from_f16(Halves x) { return hn::PromoteTo(FloatTag(), hn::BitCast(F16Tag(), x)); }
HWY_INLINE Halves to_f16(Floats x) { return hn::BitCast(HalfTag(), hn::DemoteTo(F16Tag(), x)); }

#else  // Where Highway emulates these conversions, it neither rounds nor keeps inf and NaN.

HWY_INLINE Floats from_f16(Halves x) {
  const Bits wide = hn::PromoteTo(BitsTag(), x);
  const Floats magnitude = as_floats(hn::ShiftLeft<13>(wide & bits(0x7FFF))) * splat(0x1p112F);
  const Bits special = choose(magnitude < splat(65536), bits(0), bits(0x7F800000));
  return as_floats(as_bits(magnitude) | special | hn::ShiftLeft<16>(wide & bits(0x8000)));
}

HWY_INLINE Halves to_f16(Floats x) {
  const Floats magnitude = hn::Abs(x);
  const Bits odd = hn::ShiftRight<13>(as_bits(magnitude)) & bits(1);
  const Bits normal = hn::ShiftRight<13>(as_bits(magnitude) - bits(112 << 23) + bits(0xFFF) + odd);
  // Adding 0.5 makes the float unit round to fp16's smallest step.
  const Bits subnormal = as_bits(magnitude + splat(0.5F)) - as_bits(splat(0.5F));
  const Bits finite = choose(magnitude < splat(0x1p-14F), subnormal, normal);
  const Bits special = choose(hn::IsNaN(x), bits(0x7FFF), bits(0x7C00));
  const Bits sign = hn::ShiftRight<16>(as_bits(x)) & bits(0x8000);
  return low_halves(choose(magnitude < splat(65536), finite, special) | sign);
}

#endif

// How much of a vector a step of a loop covers. A Partial goes through the same arithmetic as a
// Full, so that an element's result does not depend on where it lies.
struct Full {};
// A Full at which the loop also prefetches.
struct FullWithPrefetch : Full {};
struct Partial {
  size_t count;

  size_t bytes(Dtype dtype) const { return count * (dtype == Dtype::kF32 ? 4 : 2); }
};

HWY_INLINE Floats load(const void* from, Dtype dtype, Full /*width*/) {
  if (dtype == Dtype::kF32) return hn::LoadU(FloatTag(), static_cast<const float*>(from));
  const auto* halves = static_cast<const uint16_t*>(from);
  return dtype == Dtype::kBF16 ? load_bf16(halves) : from_f16(hn::LoadU(HalfTag(), halves));
}

template <class Tag>
HWY_INLINE void put(hn::Vec<Tag> lanes, Tag tag, void* to, Output output) {
  auto* typed = static_cast<hn::TFromD<Tag>*>(to);
  constexpr size_t kBytes = kLanes * sizeof(*typed);
  if constexpr (kBytes >= 16) {
    if (output == Output::kPastCache && reinterpret_cast<uintptr_t>(to) % kBytes == 0) {
      return hn::Stream(lanes, tag, typed);
    }
  }
  hn::StoreU(lanes, tag, typed);
}

HWY_INLINE void store(Floats x, void* to, Dtype dtype, Full /*width*/,
                      Output output = Output::kToCache) {
  if (dtype == Dtype::kF32) return put(x, FloatTag(), to, output);
  put(dtype == Dtype::kBF16 ? to_bf16(x) : to_f16(x), HalfTag(), to, output);
}

// Loads the first elements of a vector. The other lanes are zero.
inline HWY_NOINLINE Floats load(const void* from, Dtype dtype, Partial width) {
  if (!HWY_MEM_OPS_MIGHT_FAULT && dtype == Dtype::kF32) {
    return hn::MaskedLoad(hn::FirstN(FloatTag(), width.count), FloatTag(),
                          static_cast<const float*>(from));
  }
  std::array<float, kLanes> staged{};
  std::memcpy(staged.data(), from, width.bytes(dtype));
  return load(staged.data(), dtype, Full());
}

inline HWY_NOINLINE void store(Floats x, void* to, Dtype dtype, Partial width,
                               Output /*output*/ = Output::kToCache) {
  if (!HWY_MEM_OPS_MIGHT_FAULT && dtype == Dtype::kF32) {
    return hn::BlendedStore(x, hn::FirstN(FloatTag(), width.count), FloatTag(),
                            static_cast<float*>(to));
  }
  std::array<float, kLanes> staged{};
  store(x, staged.data(), dtype, Full());
  std::memcpy(to, staged.data(), width.bytes(dtype));
}

// Enough to cover the memory's latency at 50 GB/s. At a quarter of it a loop loses a fifth.
constexpr size_t kPrefetchBytes = 2048;

// Prefetches an array that a loop walks through memory. The hardware's prefetcher stops at each
// page, and the more arithmetic a loop has, the fewer of its loads are in flight.
template <class Width>
HWY_INLINE void prefetch(const void* from, Width /*width*/) {
  if constexpr (std::is_same_v<Width, FullWithPrefetch>)
    hwy::Prefetch(static_cast<const char*>(from) + kPrefetchBytes);
}

template <class Width>
HWY_INLINE Floats load_prefetching(const void* from, Dtype dtype, Width width) {
  prefetch(from, width);
  return load(from, dtype, width);
}

// Returns how many elements to peel off the front of a loop, so that its stores past the cache
// start at a line and fill whole lines.
HWY_INLINE size_t peel_count(const void* to, Dtype dtype, Output output) {
  if (output == Output::kToCache) return 0;
  return -reinterpret_cast<uintptr_t>(to) % 64 / size_of(dtype);
}

// A run of this many elements is whole cache lines in any type.
constexpr size_t kRun = 32;

template <class Step>
HWY_INLINE void for_run(size_t first, const Step& step) {
#pragma GCC unroll 2
  for (size_t line = 0; line < kRun; line += 16) {
    step(first + line, FullWithPrefetch());
    for (size_t i = kLanes; i < 16; i += kLanes) step(first + line + i, Full());
  }
}

// Calls step(index, width) over `count` elements, in an order that depends only on the arguments.
// The first `peeled` elements are handled apart.
//
// Some cores get half as much again out of memory if they walk several arrays at once. So a loop
// with few arrays cuts each into `ways` parts, and interleaves them. Their odd length keeps them in
// different cache sets. The EPYC with AVX-512 that we measure on is quickest with one part.
template <class Step>
HWY_INLINE void for_each_vector(size_t count, size_t peeled, size_t ways, const Step& step) {
  if (HWY_TARGET == HWY_AVX3) ways = 1;
  peeled = std::min(peeled, count);
  const size_t runs = (count - peeled) / ways / kRun;
  const size_t length = (runs - (ways > 1 && runs > 0 && runs % 2 == 0)) * kRun;
  const size_t end = peeled + ways * length;
  for (size_t i = peeled; i < peeled + length; i += kRun) {
#pragma GCC unroll 1
    for (size_t way = 0; way < ways; ++way) for_run(i + way * length, step);
  }
  for (auto [i, stop] : {std::pair(size_t{0}, peeled), std::pair(end, count)}) {
    for (; i + kLanes <= stop; i += kLanes) step(i, Full());
    if (i < stop) step(i, Partial{stop - i});
  }
}

// Makes stores past the cache visible before whatever signals that they are done.
HWY_INLINE void finish(Output output) {
  if (output == Output::kPastCache) hwy::FlushStream();
}

// Calls visit with `dtype` as a constant, which takes the branches on it out of a loop.
template <class Visit>
HWY_INLINE auto with_constant(Dtype dtype, const Visit& visit) {
  if (dtype == Dtype::kF32) return visit(std::integral_constant<Dtype, Dtype::kF32>());
  if (dtype == Dtype::kBF16) return visit(std::integral_constant<Dtype, Dtype::kBF16>());
  return visit(std::integral_constant<Dtype, Dtype::kF16>());
}

}  // namespace shardwise::host::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
