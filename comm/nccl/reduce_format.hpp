// The types in which values travel when NCCL would not reduce their own type as we promise.
//
// NCCL rounds a 16-bit sum after each addition, loses NaN in a minimum or maximum, and wraps the
// sum behind an integer average. So a reduction encodes its input in a format that NCCL reduces
// well with the same operation, and decodes the result:
//
//     16-bit sum, average or product    fp32
//     minimum or maximum of floats      int64 keys in the floats' order, where NaN's key wins
//     average of u8 or i32              int64
//     average of i64                    two int64, for its upper and its lower half
#pragma once

#include "core/device.hpp"

namespace shardwise::nccl {

struct ReduceFormat {
  ReduceFormat(Dtype original_dtype, Op reduction);

  // Whether NCCL can take the values as they are. An average must still be decoded, to divide it.
  bool is_original() const { return dtype == original && words == 1; }
  size_t bytes_per_value() const { return words * size_of(dtype); }

  // Encodes `rows` rows of `count` values, which start `stride` values apart, and packs them in
  // `to`.
  void encode(const void* from, size_t count, size_t rows, size_t stride, void* to,
              Stream stream) const;
  // Decodes a result, and divides an average by `ranks`. If `is_original`, `to` may be `from`.
  void decode(const void* from, size_t count, int ranks, void* to, Stream stream) const;

  Dtype original;
  Op op;
  Dtype dtype;
  // How many elements of `dtype` encode one value.
  size_t words = 1;
};

}  // namespace shardwise::nccl
