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

HWY_INLINE Floats from_bf16(Halves x) {
  return as_floats(hn::ShiftLeft<16>(hn::PromoteTo(BitsTag(), x)));
}

// Highway's own conversion truncates in some versions.
HWY_INLINE Halves to_bf16(Floats x) {
  const Bits odd = hn::ShiftRight<16>(as_bits(x)) & bits(1);
  const Bits rounded = as_bits(x) + bits(0x7FFF) + odd;
  return low_halves(hn::ShiftRight<16>(choose(hn::IsNaN(x), bits(0x7FFFFFFF), rounded)));
}

#if HWY_TARGET == HWY_AVX3 || HWY_TARGET == HWY_AVX2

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

// How much of a vector a step of a loop covers. A Part goes through the same arithmetic as a Whole,
// so that an element's result does not depend on where it lies.
struct Whole {};
struct Part {
  size_t count;
};

HWY_INLINE Floats load(const void* from, Dtype dtype, Whole /*width*/) {
  if (dtype == Dtype::kF32) return hn::LoadU(FloatTag(), static_cast<const float*>(from));
  const Halves halves = hn::LoadU(HalfTag(), static_cast<const uint16_t*>(from));
  return dtype == Dtype::kBF16 ? from_bf16(halves) : from_f16(halves);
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

HWY_INLINE void store(Floats x, void* to, Dtype dtype, Whole /*width*/,
                      Output output = Output::kToCache) {
  if (dtype == Dtype::kF32) return put(x, FloatTag(), to, output);
  put(dtype == Dtype::kBF16 ? to_bf16(x) : to_f16(x), HalfTag(), to, output);
}

// The other lanes are zero.
inline HWY_NOINLINE Floats load(const void* from, Dtype dtype, Part width) {
  std::array<float, kLanes> staged{};
  std::memcpy(staged.data(), from, width.count * size_of(dtype));
  return load(staged.data(), dtype, Whole());
}

inline HWY_NOINLINE void store(Floats x, void* to, Dtype dtype, Part width,
                               Output /*output*/ = Output::kToCache) {
  std::array<float, kLanes> staged{};
  store(x, staged.data(), dtype, Whole());
  std::memcpy(to, staged.data(), width.count * size_of(dtype));
}

// The elements to handle first so that stores past the cache, which must be aligned, can follow.
HWY_INLINE size_t lead_in(const void* to, Dtype dtype, Output output) {
  if (output == Output::kToCache) return 0;
  return -(reinterpret_cast<uintptr_t>(to) / size_of(dtype)) % kLanes;
}

// Calls step(index, width) over `count` elements.
template <class Step>
HWY_INLINE void for_each_vector(size_t count, size_t lead, const Step& step) {
  size_t i = std::min(lead, count);
  if (i > 0) step(0, Part{i});
  for (; i + kLanes <= count; i += kLanes) step(i, Whole());
  if (i < count) step(i, Part{count - i});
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
