#include "tests/support/codecs.hpp"

#include <cfloat>

namespace shardwise::test {

double ReferenceCodec::scale(const Values& values, size_t index) const {
  double largest = 0x1p-90;
  for (size_t i = index / 64 * 64; i < std::min(values.size(), index / 64 * 64 + 64); ++i) {
    if (std::isnan(values[i]) || (std::isinf(values[i]) && power_ != 4)) return NAN;
    largest = std::max(largest, std::min<double>(std::abs(values[i]), FLT_MAX));
  }
  return largest;
}

Values ReferenceCodec::round_trip(const Values& values) const {
  Values result;
  double of_block = 0;
  for (size_t i = 0; i < values.size(); ++i) {
    if (i % 64 == 0) of_block = scale(values, i);
    result.push_back(value(std::nearbyint(ideal_code(values[i], of_block)), of_block));
  }
  return result;
}

}  // namespace shardwise::test
