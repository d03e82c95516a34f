// The two 8-bit floats that collectives reduce. They convert to and from fp32, on either device.
#pragma once

#include <cstring>

#include "core/dtype.hpp"

namespace shardwise {

// With 2 fraction bits it has infinities, like an IEEE float. With 3 it has none, and only the
// code with all bits set is NaN.
template <int kFractionBits>
class Float8 {
 public:
  // Rounds to nearest even. A value past the range becomes infinite if it can, and else the largest
  // value, as in NCCL and PyTorch.
  SW_HOST_DEVICE explicit Float8(float value) {
    const uint32_t bits = recast<uint32_t>(value);
    const uint32_t size = bits & 0x7FFFFFFF;
    uint32_t code = 0;
    if (size < kRebias + (1U << 23)) {
      // Floats from 2^23 on are integers, so this sum rounds to a count of the smallest steps.
      code = recast<uint32_t>(recast<float>(size) * kStepsInOne + 0x1p23F) & 0xFF;
    } else {
      code = (size - kRebias + (1U << (kDropped - 1)) - 1 + (size >> kDropped & 1)) >> kDropped;
    }
    if (code >= kOverflow) code = size > 0x7F800000 ? 0x7F : kLargest;
    bits_ = static_cast<uint8_t>((bits >> 24 & 0x80) | code);
  }

  SW_HOST_DEVICE explicit operator float() const {
    const uint32_t code = bits_ & 0x7F;
    uint32_t size = (code << kDropped) + kRebias;
    if (code >> kFractionBits == 0) size = recast<uint32_t>(static_cast<float>(code) / kStepsInOne);
    if (code >= kOverflow) size = code == 0x7C ? 0x7F800000 : 0x7FC00000;
    return recast<float>(size | (bits_ & 0x80U) << 24);
  }

 private:
  static constexpr int kBias = (1 << (6 - kFractionBits)) - 1;
  static constexpr int kDropped = 23 - kFractionBits;
  static constexpr uint32_t kRebias = (127U - kBias) << 23;
  // The inverse of the smallest subnormal.
  static constexpr float kStepsInOne = 1 << (kBias - 1 + kFractionBits);
  // The first code that is not finite.
  static constexpr uint32_t kOverflow = kFractionBits == 2 ? 0x7C : 0x7F;
  static constexpr uint32_t kLargest = kFractionBits == 2 ? 0x7C : 0x7E;

  template <class To, class From>
  SW_HOST_DEVICE static To recast(From from) {
    To to;
    std::memcpy(&to, &from, sizeof to);
    return to;
  }

  uint8_t bits_;
};

using Float8E4M3 = Float8<3>;
using Float8E5M2 = Float8<2>;

}  // namespace shardwise
