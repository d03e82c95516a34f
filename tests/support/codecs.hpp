// The codecs as include/shardwise/kernels.h defines them, worked out in doubles.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstring>

#include "tests/support/numbers.hpp"

namespace shardwise::test {

inline constexpr std::array kCodecs = {SW_CODEC_INT8, SW_CODEC_INT4, SW_CODEC_SQUARE_ROOT,
                                       SW_CODEC_FOURTH_ROOT};

class ReferenceCodec {
 public:
  explicit ReferenceCodec(sw_codec codec)
      : is_int4_(codec == SW_CODEC_INT4),
        top_(is_int4_                        ? 7
             : codec == SW_CODEC_FOURTH_ROOT ? 255
                                             : 127),
        power_(codec == SW_CODEC_FOURTH_ROOT   ? 4
               : codec == SW_CODEC_SQUARE_ROOT ? 2
                                               : 1) {}

  size_t record_bytes() const { return is_int4_ ? 36 : 68; }

  // Of the block that has element `index`.
  double scale(const Values& values, size_t index) const;
  // The code that would give the value exactly, if it need not be whole. Up to the square root's
  // first code it is linear in the value.
  double ideal_code(double value, double scale) const {
    if (std::isnan(scale)) return 0;
    const double code = top_ * std::pow(std::min(std::abs(value) / scale, 1.0), 1.0 / power_);
    if (power_ == 2 && code < 1) return std::copysign(code * code, value);
    return power_ == 4 && value > 0 ? std::max(code, 1.0) : std::copysign(code, value);
  }
  double value(double code, double scale) const {
    return std::copysign(std::pow(std::abs(code) / top_, power_), code) * scale;
  }
  Values round_trip(const Values& values) const;

  int stored_code(const Bytes& records, size_t index) const {
    const size_t place = index % 64;
    const int byte =
        static_cast<int>(records[index / 64 * record_bytes() + place % (is_int4_ ? 32 : 64)]);
    if (!is_int4_) return power_ == 4 || byte < 128 ? byte : byte - 256;
    const int half = place < 32 ? byte % 16 : byte / 16;
    return half < 8 ? half : half - 16;
  }
  double stored_scale(const Bytes& records, size_t index) const {
    float scale = 0;
    std::memcpy(&scale, &records[(index / 64 + 1) * record_bytes() - sizeof scale], sizeof scale);
    return scale;
  }

 private:
  bool is_int4_;
  double top_;
  int power_;
};

// The distance between two neighbouring masters of a 16-bit type with an 8-bit correction.
inline double correction_step(sw_dtype dtype, double value) {
  const int exponent = std::max(std::ilogb(value), dtype == SW_F16 ? -14 : -126);
  return std::ldexp(1, exponent - (dtype == SW_F16 ? 10 : 7) - 8);
}

}  // namespace shardwise::test
