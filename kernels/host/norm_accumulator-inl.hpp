// A running norm of vectors. Highway includes this once per instruction set.
#if defined(SW_KERNELS_HOST_NORM_ACCUMULATOR_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef SW_KERNELS_HOST_NORM_ACCUMULATOR_INL
#undef SW_KERNELS_HOST_NORM_ACCUMULATOR_INL
#else
#define SW_KERNELS_HOST_NORM_ACCUMULATOR_INL
#endif

#include "kernels/host/lanes-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace shardwise::host::HWY_NAMESPACE {

class NormAccumulator {
 public:
  HWY_INLINE NormAccumulator()
      : sum0_(hn::Zero(DoubleTag())),
        sum1_(sum0_),
        sum2_(sum0_),
        sum3_(sum0_),
        largest_(hn::Zero(IntTag())) {}

  HWY_INLINE void add(NormKind kind, Floats x) {
    if (kind == NormKind::kMax) {
      // As integers, magnitudes are in order, with NaN above infinity.
      largest_ = hn::Max(largest_, hn::BitCast(IntTag(), hn::Abs(x)));
    } else if (kind == NormKind::kOne) {
      add_wide(kind, low(hn::Abs(x)), high(hn::Abs(x)));
    } else if (kind == NormKind::kTwo) {
      add_wide(kind, low(x), high(x));
    }
  }

  // Adds a vector as it lies in memory.
  template <class Width>
  HWY_INLINE void add(NormKind kind, const void* from, Dtype dtype, Width width) {
#if SW_IS_X86
    if (kind != NormKind::kMax && !std::is_same_v<Width, Partial>) {
      return add_wide(kind, widen(kind, load_half(from, dtype, 0)),
                      widen(kind, load_half(from, dtype, 1)));
    }
#endif
    add(kind, load(from, dtype, width));
  }

  HWY_INLINE double norm(NormKind kind) const {
    if (kind == NormKind::kMax) {
      return hn::GetLane(hn::BitCast(FloatTag(), hn::MaxOfLanes(IntTag(), largest_)));
    }
    const double total =
        hn::GetLane(hn::SumOfLanes(DoubleTag(), (sum0_ + sum1_) + (sum2_ + sum3_)));
    return kind == NormKind::kTwo ? std::sqrt(total) : total;
  }

 private:
  using DoubleTag = hn::ScalableTag<double>;
  using IntTag = hn::RebindToSigned<FloatTag>;
  using Doubles = hn::Vec<DoubleTag>;

#if HWY_TARGET == HWY_SCALAR
  static HWY_INLINE Doubles low(Floats x) { return hn::PromoteTo(DoubleTag(), x); }
  static HWY_INLINE Doubles high(Floats /*x*/) { return hn::Zero(DoubleTag()); }
#else
  static HWY_INLINE Doubles low(Floats x) {
    return hn::PromoteTo(DoubleTag(), hn::LowerHalf(hn::Half<FloatTag>(), x));
  }
  static HWY_INLINE Doubles high(Floats x) {
    return hn::PromoteTo(DoubleTag(), hn::UpperHalf(hn::Half<FloatTag>(), x));
  }
#endif

#if SW_IS_X86  // Loading two halves is quicker than taking a whole vector apart.
  using NarrowTag = hn::Half<FloatTag>;
  using Narrow = hn::Vec<NarrowTag>;

  // Loads half of a vector. For bf16, the halves are the even and the odd elements.
  static HWY_INLINE Narrow load_half(const void* from, Dtype dtype, size_t half) {
    if (dtype == Dtype::kBF16) {
      const hn::RebindToUnsigned<NarrowTag> tag;
      const auto pairs = hn::LoadU(tag, static_cast<const uint32_t*>(from));
      return hn::BitCast(NarrowTag(),
                         half == 0 ? hn::ShiftLeft<16>(pairs) : pairs & hn::Set(tag, 0xFFFF0000));
    }
    const void* first = element(from, half * kLanes / 2, dtype);
    if (dtype == Dtype::kF32) return hn::LoadU(NarrowTag(), static_cast<const float*>(first));
    return hn::PromoteTo(NarrowTag(),
                         hn::LoadU(hn::Half<F16Tag>(), static_cast<const hwy::float16_t*>(first)));
  }
  static HWY_INLINE Doubles widen(NormKind kind, Narrow x) {
    return hn::PromoteTo(DoubleTag(), kind == NormKind::kOne ? hn::Abs(x) : x);
  }
#endif

  // Adds two vectors of doubles, or their squares. A product of floats is exact in a double, so
  // fusing it changes nothing, and a product with 1 keeps the adders free for the conversions. The
  // sums take turns, so that an addition does not wait for the one before it.
  HWY_INLINE void add_wide(NormKind kind, Doubles a, Doubles b) {
    const Doubles one = hn::Set(DoubleTag(), 1);
    const Doubles first = hn::MulAdd(a, kind == NormKind::kTwo ? a : one, sum0_);
    const Doubles second = hn::MulAdd(b, kind == NormKind::kTwo ? b : one, sum1_);
    sum0_ = sum2_;
    sum1_ = sum3_;
    sum2_ = first;
    sum3_ = second;
  }

  // GCC would keep an array of these in memory, at half the speed.
  Doubles sum0_, sum1_, sum2_, sum3_;
  hn::Vec<IntTag> largest_;
};

}  // namespace shardwise::host::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
