// A block's running norm.
#pragma once

#include <cub/block/block_reduce.cuh>

#include "kernels/cuda/packs.cuh"

namespace shardwise::cuda {

// The sum, or the largest, of every thread's value, for every thread.
inline __device__ double reduce_block(double value, bool largest) {
  using Reduce = cub::BlockReduce<double, kThreads>;
  __shared__ Reduce::TempStorage storage;
  __shared__ double result;
  const double reduced = Reduce(storage).Reduce(
      value, [=](double a, double b) { return largest ? max_or_nan(a, b) : a + b; });
  if (threadIdx.x == 0) result = reduced;
  __syncthreads();
  const double shared = result;
  __syncthreads();  // The next call may overwrite it.
  return shared;
}

class Meter {
 public:
  // kOther measures as kMax, which is its first pass.
  SW_ELEMENT explicit Meter(NormKind kind) : kind_(kind) {}

  template <int kWidth>
  SW_ELEMENT void add(const Pack<kWidth>& pack) {
    if (kind_ == NormKind::kTwo) {
      for (const double x : pack.values) total_ = fma(x, x, total_);
    } else if (kind_ == NormKind::kOne) {
      for (const float x : pack.values) total_ += fabsf(x);
    } else if (kind_ != NormKind::kNone) {
      // As integers, magnitudes are in order, with NaN above infinity.
      for (const float x : pack.values) largest_ = max(largest_, __float_as_uint(x) & 0x7FFFFFFF);
    }
  }

  // Every thread of the block calls this.
  SW_ELEMENT double block_norm() const {
    const bool sums = kind_ == NormKind::kOne || kind_ == NormKind::kTwo;
    const double reduced = reduce_block(sums ? total_ : __uint_as_float(largest_), !sums);
    return kind_ == NormKind::kTwo ? sqrt(reduced) : reduced;
  }

 private:
  NormKind kind_;
  double total_ = 0;
  uint32_t largest_ = 0;
};

}  // namespace shardwise::cuda
