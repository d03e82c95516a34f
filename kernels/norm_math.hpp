// The arithmetic of p-norms that both devices share.
//
// A norm is computed in levels: each block of a table, then all blocks of a rank, then all ranks.
// Every partial result is itself a norm, since the p-norm of the parts' p-norms is the p-norm of
// the whole. So one function combines every level, for any p. The blocks are fixed and are combined
// in a fixed order, so the result does not depend on scheduling. A norm is finite exactly when its
// elements are, so it is also the check for inf and NaN.
//
// For p = 1, 2 and infinity a block takes one pass over its data, which a reduction fuses with its
// own. Any other p takes two: one finds the largest magnitude, and one sums the powers of the
// elements divided by it, which keeps them in range.
#pragma once

#include <cmath>

#include "core/buffer.hpp"

namespace shardwise {

// The values of p that have code of their own. kOther is any other p, and kNone is no norm.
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

// Whether the norm is just the largest magnitude. If not, it is largest * root(sum of power(x /
// largest)).
SW_HOST_DEVICE inline bool norm_is_largest(double largest, double p) {
  return norm_kind(p) == NormKind::kMax || largest == 0 || !is_finite(largest);
}
SW_HOST_DEVICE inline double power(double x, double p) {
  return p == 1 ? x : p == 2 ? x * x : pow(x, p);
}
SW_HOST_DEVICE inline double root(double x, double p) {
  return p == 1 ? x : p == 2 ? sqrt(x) : pow(x, 1 / p);
}

// Adds a value to a sum of powers, which for an infinite p is the largest magnitude so far.
SW_HOST_DEVICE inline double add_power(double sum, double x, double p) {
  return norm_kind(p) == NormKind::kMax ? max_or_nan(sum, fabs(x)) : sum + power(fabs(x), p);
}
SW_HOST_DEVICE inline double norm_of_powers(double sum, double p) {
  return norm_kind(p) == NormKind::kMax ? sum : root(sum, p);
}

// Returns what values are divided by before they are raised to p. For p = 1 or 2 the powers of fp32
// values stay in range without that, and are more exact.
SW_HOST_DEVICE inline double norm_unit(double largest, double p) {
  return norm_kind(p) == NormKind::kOther ? largest : 1;
}

}  // namespace shardwise
