// Random elements, and scalar access to them for checking results.
#pragma once

#include <cmath>
#include <cstring>
#include <random>
#include <string>

#include "shardwise/shardwise.hpp"

namespace shardwise::bench {

inline size_t width_of(sw_dtype dtype) { return dtype == SW_F32 ? 4 : 2; }

inline const char* name_of(sw_dtype dtype) {
  return dtype == SW_F32 ? "fp32" : dtype == SW_BF16 ? "bf16" : "fp16";
}

// Magnitudes from 1/128 to 1, so that nothing is denormal.
inline std::vector<char> random_elements(size_t count, sw_dtype dtype, bool positive,
                                         unsigned seed) {
  const uint32_t fraction = dtype == SW_F32 ? 23 : dtype == SW_BF16 ? 7 : 10;
  const uint32_t lowest = dtype == SW_F16 ? 8 : 120;
  const size_t width = width_of(dtype);
  std::vector<char> bytes(count * width);
  std::minstd_rand random(seed + 1);
  for (size_t i = 0; i < count; ++i) {
    const uint32_t sign = positive ? 0 : random() % 2;
    const uint32_t bits =
        sign << (8 * width - 1) | ((lowest << fraction) + random() % (7 << fraction));
    std::memcpy(&bytes[i * width], &bits, width);
  }
  return bytes;
}

// Finite elements in the host's memory.
struct Elements {
  char* data;
  sw_dtype dtype;

  float operator[](size_t index) const {
    if (dtype == SW_F32) return reinterpret_cast<const float*>(data)[index];
    const uint32_t half = reinterpret_cast<const uint16_t*>(data)[index];
    const uint32_t bits = dtype == SW_BF16 ? half << 16 : half >> 15 << 31 | (half & 0x7FFF) << 13;
    float value = 0;
    std::memcpy(&value, &bits, sizeof value);
    return dtype == SW_BF16 ? value : value * 0x1p112F;
  }

  // For fp32, and for values that bf16 holds.
  void set(size_t index, float value) const {
    uint32_t bits = 0;
    std::memcpy(&bits, &value, sizeof bits);
    if (dtype == SW_F32) {
      reinterpret_cast<float*>(data)[index] = value;
    } else {
      reinterpret_cast<uint16_t*>(data)[index] = bits >> 16;
    }
  }
};

inline void expect_near(double value, double expected, double tolerance, const char* what) {
  if (std::abs(value - expected) <= tolerance) return;
  throw std::runtime_error(std::string(what) + " gave " + std::to_string(value) + " in place of " +
                           std::to_string(expected));
}

// A weight after its first step, from moments that need not be zero.
inline double stepped(const sw_optimizer& o, double weight, double grad, double moment1 = 0,
                      double moment2 = 0) {
  if (o.algorithm == SW_SGD) return weight - o.lr * (o.momentum * moment1 + grad);
  const double mean = moment1 * o.beta1 / (1 - o.beta1) + grad;
  const double square = moment2 * o.beta2 / (1 - o.beta2) + grad * grad;
  return weight * (1 - o.lr * o.weight_decay) - o.lr * mean / (std::sqrt(square) + o.eps);
}

}  // namespace shardwise::bench
