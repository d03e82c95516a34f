// A running norm of vectors. Highway includes this once per instruction set.
#if defined(SW_KERNELS_HOST_METER_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef SW_KERNELS_HOST_METER_INL
#undef SW_KERNELS_HOST_METER_INL
#else
#define SW_KERNELS_HOST_METER_INL
#endif

#include "kernels/host/lanes-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace shardwise::host::HWY_NAMESPACE {

class Meter {
 public:
  HWY_INLINE Meter()
      : low_(hn::Zero(DoubleTag())), high_(hn::Zero(DoubleTag())), largest_(hn::Zero(IntTag())) {}

  HWY_INLINE void add(NormKind kind, Floats x) {
    if (kind == NormKind::kMax) {
      // As integers, magnitudes are in order, with NaN above infinity.
      largest_ = hn::Max(largest_, hn::BitCast(IntTag(), hn::Abs(x)));
    } else if (kind == NormKind::kOne) {
      low_ += low(hn::Abs(x));
      high_ += high(hn::Abs(x));
    } else if (kind == NormKind::kTwo) {
      // The square of a float is exact in a double, so fusing it changes nothing.
      low_ = hn::MulAdd(low(x), low(x), low_);
      high_ = hn::MulAdd(high(x), high(x), high_);
    }
  }

  HWY_INLINE double norm(NormKind kind) const {
    if (kind == NormKind::kMax) {
      return hn::GetLane(hn::BitCast(FloatTag(), hn::MaxOfLanes(IntTag(), largest_)));
    }
    const double total = hn::GetLane(hn::SumOfLanes(DoubleTag(), low_ + high_));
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

  Doubles low_;
  Doubles high_;
  hn::Vec<IntTag> largest_;
};

}  // namespace shardwise::host::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
