// How collectives combine elements that the vector loops for fp32, bf16 and fp16 do not take.
#pragma once

#include "core/buffer.hpp"
#include "kernels/float8.hpp"

namespace shardwise {

__extension__ using Int128 = __int128;

// Calls visit.operator()<Stored, Accumulator>() with the types for reducing integers by `op`. Sums
// and products wrap, so they are unsigned, and too wide to be promoted to int. The sum behind an
// average must not wrap, so it is `Wide`.
template <class T, class Wide, class Visit>
SW_HOST_DEVICE void with_integer_accumulator(Op op, const Visit& visit) {
  using Unsigned = std::make_unsigned_t<T>;
  if (op == Op::kAvg) return visit.template operator()<T, Wide>();
  if (op == Op::kMin || op == Op::kMax) return visit.template operator()<T, T>();
  visit.template operator()<Unsigned, std::conditional_t<sizeof(T) == 2, uint32_t, Unsigned>>();
}

// The same for any `dtype` that is not trainable.
template <class Visit>
SW_HOST_DEVICE void with_accumulator(Dtype dtype, Op op, const Visit& visit) {
  if (dtype == Dtype::kF64) return visit.template operator()<double, double>();
  if (dtype == Dtype::kF8E4M3) return visit.template operator()<Float8E4M3, float>();
  if (dtype == Dtype::kF8E5M2) return visit.template operator()<Float8E5M2, float>();
  if (dtype == Dtype::kI64) return with_integer_accumulator<int64_t, Int128>(op, visit);
  if (dtype == Dtype::kU64) return with_integer_accumulator<uint64_t, Int128>(op, visit);
  if (dtype == Dtype::kI32) return with_integer_accumulator<int32_t, int64_t>(op, visit);
  if (dtype == Dtype::kU32) return with_integer_accumulator<uint32_t, int64_t>(op, visit);
  if (dtype == Dtype::kI16) return with_integer_accumulator<int16_t, int32_t>(op, visit);
  if (dtype == Dtype::kU16) return with_integer_accumulator<uint16_t, int32_t>(op, visit);
  if (dtype == Dtype::kI8) return with_integer_accumulator<int8_t, int32_t>(op, visit);
  with_integer_accumulator<uint8_t, int32_t>(op, visit);
}

// Turns the combination of all ranks' values into the result: it divides an average, and scales.
template <class Accumulator>
SW_HOST_DEVICE Accumulator finish_total(Accumulator total, Op op, int ranks, double scale) {
  if (op == Op::kAvg) total /= static_cast<Accumulator>(ranks);
  if constexpr (std::is_floating_point_v<Accumulator>) {
    if (scale != 1) total *= static_cast<Accumulator>(scale);
  }
  return total;
}

}  // namespace shardwise
