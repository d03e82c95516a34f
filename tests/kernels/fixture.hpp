#pragma once

#include "tests/support/device.hpp"

namespace shardwise::test {

// Empty, shorter than a vector, round a pack and a warp, and longer than a piece on either device.
inline constexpr std::array<size_t, 9> kRaggedCounts = {0, 1, 7, 8, 33, 256, 2049, 0, 33001};

class KernelTest : public OnEachDevice {
 protected:
  Tensors make(sw_dtype dtype, const std::vector<Values>& values, size_t shift = 0,
               size_t alignment = 0) const {
    std::vector<Array> arrays;
    arrays.reserve(values.size());
    for (const Values& tensor : values) arrays.emplace_back(device(), dtype, tensor, shift);
    return {context.get(), arrays, alignment};
  }

  static std::vector<Values> ragged(sw_dtype dtype, uint64_t seed, double scale = 1) {
    std::vector<Values> values;
    values.reserve(kRaggedCounts.size());
    for (const size_t count : kRaggedCounts) {
      values.push_back(random_values(seed * 100 + values.size(), count, dtype, scale));
    }
    return values;
  }

  double norm_of(const Tensors& tensors, double p) const {
    sw::check(sw_norm(tensors, p, norm.data<double>(), nullptr, stream));
    stream.sync();
    return norm.scalar();
  }

  sw::Context context = make_context(device());
  TestStream stream{device()};
  Array norm{device(), SW_F64, {-1}};
};

}  // namespace shardwise::test
