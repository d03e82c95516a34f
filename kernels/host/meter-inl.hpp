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
  HWY_INLINE Meter() : largest_(hn::Zero(IntTag())) {
    for (Doubles& sum : sums_) sum = hn::Zero(DoubleTag());
  }

  HWY_INLINE void add(NormKind kind, Floats x) {
    if (kind == NormKind::kMax) {
      // As integers, magnitudes are in order, with NaN above infinity.
      largest_ = hn::Max(largest_, hn::BitCast(IntTag(), hn::Abs(x)));
    } else if (kind == NormKind::kOne) {
      // A product with 1 keeps the adders free for the conversions.
      add_products(low(hn::Abs(x)), hn::Set(DoubleTag(), 1), high(hn::Abs(x)),
                   hn::Set(DoubleTag(), 1));
    } else if (kind == NormKind::kTwo) {
      add_products(low(x), low(x), high(x), high(x));
    }
  }

  HWY_INLINE double norm(NormKind kind) const {
    if (kind == NormKind::kMax) {
      return hn::GetLane(hn::BitCast(FloatTag(), hn::MaxOfLanes(IntTag(), largest_)));
    }
    const double total =
        hn::GetLane(hn::SumOfLanes(DoubleTag(), (sums_[0] + sums_[1]) + (sums_[2] + sums_[3])));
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

  // A product of floats is exact in a double, so fusing it changes nothing. The sums take turns,
  // so that an addition does not wait for the one before it.
  HWY_INLINE void add_products(Doubles a, Doubles b, Doubles c, Doubles d) {
    const Doubles first = hn::MulAdd(a, b, sums_[0]);
    const Doubles second = hn::MulAdd(c, d, sums_[1]);
    sums_[0] = sums_[2];
    sums_[1] = sums_[3];
    sums_[2] = first;
    sums_[3] = second;
  }

  Doubles sums_[4];  // On Arm, std::array cannot construct vectors.
  hn::Vec<IntTag> largest_;
};

}  // namespace shardwise::host::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
