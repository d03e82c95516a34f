// The types in which values travel when NCCL would not reduce their own type as we promise.
//
// NCCL rounds a narrow sum after each addition, loses NaN in a minimum or maximum, wraps the sum
// behind an integer average, and has no bitwise operations. So a reduction encodes its input in a
// format that NCCL reduces well, and decodes the result:
//
//     sum, average or product of 8- or 16-bit floats   fp32
//     minimum or maximum of floats                     int64 keys in the floats' order, where NaN
//     wins 16-bit integers; average of up to 32 bits        int64 average of 64-bit integers two
//     int64, for the upper and the lower half and, or, xor                                     a
//     byte for each bit, with minimum, maximum or sum
#pragma once

#include "comm/collective.hpp"
#include "core/device.hpp"

namespace shardwise::nccl {

struct ReduceFormat {
  explicit ReduceFormat(const Signature& call);

  // The operation that NCCL applies to the encoded values.
  Op carrier_op() const {
    if (!is_bitwise(op)) return op;
    return op == Op::kAnd ? Op::kMin : op == Op::kOr ? Op::kMax : Op::kSum;
  }
  // Whether NCCL can take the values as they are. An average or a scaled sum must still be decoded.
  bool is_original() const { return dtype == original && words == 1; }
  size_t bytes_per_value() const { return words * size_of(dtype); }

  // Encodes `rows` rows of `count` values, which start `stride` values apart, and packs them in
  // `to`.
  void encode(const void* from, size_t count, size_t rows, size_t stride, void* to,
              Stream stream) const;
  // Decodes a result, divides an average by `ranks`, and scales. If `is_original`, `to` may be
  // `from`.
  void decode(const void* from, size_t count, int ranks, void* to, Stream stream) const;

  Dtype original;
  Op op;
  double scale;
  Dtype dtype;
  // How many elements of `dtype` encode one value.
  size_t words = 1;
};

}  // namespace shardwise::nccl
