// The types in which collectives combine elements that are not computed with as fp32.
#pragma once

#include "core/buffer.hpp"

namespace shardwise {

__extension__ using Int128 = __int128;

// Calls visit.operator()<Stored, Accumulator>() with the types for reducing `dtype` by `op`. Sums
// and products wrap, so they are unsigned. The sum behind an average must not wrap, so it is wider.
template <class Visit>
void with_accumulator(Dtype dtype, Op op, const Visit& visit) {
  const auto integer = [&]<class T, class Wide>() {
    using Unsigned = std::make_unsigned_t<T>;
    if (op == Op::kAvg) return visit.template operator()<T, Wide>();
    if (op == Op::kMin || op == Op::kMax) return visit.template operator()<T, T>();
    return visit.template operator()<Unsigned, Unsigned>();
  };
  if (dtype == Dtype::kI64) return integer.template operator()<int64_t, Int128>();
  if (dtype == Dtype::kI32) return integer.template operator()<int32_t, int64_t>();
  if (dtype == Dtype::kU8) return integer.template operator()<uint8_t, uint32_t>();
  return visit.template operator()<double, double>();
}

}  // namespace shardwise
