// How norms are put together, on both devices.
//
// Every partial result is itself a norm, since the p-norm of the parts' p-norms is the p-norm of
// the whole. It is finite exactly when its elements are, so it also is the inf and NaN check.
#pragma once

#include <cmath>

#include "core/buffer.hpp"

namespace shardwise {

// kOther needs the largest magnitude first, to keep its powers in range, and so a second pass.
enum class NormKind : uint8_t { kNone, kOne, kTwo, kMax, kOther };

SW_HOST_DEVICE inline NormKind norm_kind(double p) {
  if (p == 1) return NormKind::kOne;
  if (p == 2) return NormKind::kTwo;
  return p == HUGE_VAL ? NormKind::kMax : NormKind::kOther;
}

inline void check_norm_type(double p) {
  require(p > 0, "the p of a norm must be above 0, but is ", p);
}

// NOLINTNEXTLINE(misc-redundant-expression)
SW_HOST_DEVICE inline bool is_finite(double x) { return x - x == 0; }

SW_HOST_DEVICE inline double max_or_nan(double a, double b) { return a > b || a != a ? a : b; }

// A norm is largest * root(sum of power(x / largest)), unless it is just the largest magnitude.
SW_HOST_DEVICE inline bool norm_is_largest(double largest, double p) {
  return norm_kind(p) == NormKind::kMax || largest == 0 || !is_finite(largest);
}
SW_HOST_DEVICE inline double power(double x, double p) {
  return p == 1 ? x : p == 2 ? x * x : pow(x, p);
}
SW_HOST_DEVICE inline double root(double x, double p) {
  return p == 1 ? x : p == 2 ? sqrt(x) : pow(x, 1 / p);
}

// The norms of fp32 values need no such scaling for p = 1 or 2, and are more exact without.
SW_HOST_DEVICE inline double norm_unit(double largest, double p) {
  return norm_kind(p) == NormKind::kOther ? largest : 1;
}

}  // namespace shardwise
