// Accumulates the norm of the values that a block's threads see.
#pragma once

#include <cub/block/block_reduce.cuh>

#include "kernels/cuda/packs.cuh"

namespace shardwise::cuda {

// Returns to every thread of the block the sum, or the largest, of all their values.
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

class NormAccumulator {
 public:
  // kOther is treated as kMax, which is its first pass.
  SW_ELEMENT explicit NormAccumulator(NormKind kind) : kind_(kind) {}

  template <int kWidth>
  SW_ELEMENT void add(const Pack<kWidth>& pack) {
    if (kind_ == NormKind::kTwo) {
      add_terms<true>(pack);
    } else if (kind_ == NormKind::kOne) {
      add_terms<false>(pack);
    } else if (kind_ != NormKind::kNone) {
      // As integers, magnitudes are in order, with NaN above infinity.
      for (const float x : pack.values) largest_ = max(largest_, __float_as_uint(x) & 0x7FFFFFFF);
    }
  }

  // Returns the norm over the whole block. Every thread of the block must call it.
  SW_ELEMENT double block_norm() const {
    const bool sums = kind_ == NormKind::kOne || kind_ == NormKind::kTwo;
    const double reduced =
        reduce_block(sums ? total_ + residue_ : __uint_as_float(largest_), !sums);
    return kind_ == NormKind::kTwo ? sqrt(reduced) : reduced;
  }

 private:
  // Adds the pack's squares or magnitudes with the accuracy of fp64, but in fp32, since consumer
  // GPUs have too few fp64 units to keep up with their memory.
  //
  // A first, rounded sum gives a `bias` that is a little above all terms together. The terms are
  // then added to the bias, so the running sum never doubles, and the difference between two of its
  // values is exact. A term less that difference is what its addition has lost, which goes to
  // `residue_`. Sums near the ends of fp32's range, and inf and NaN, take the slow way.
  template <bool kSquares, int kWidth>
  SW_ELEMENT void add_terms(const Pack<kWidth>& pack) {
    const auto add_term = [](float x, float sum) {
      return kSquares ? __fmaf_rn(x, x, sum) : fabsf(x) + sum;
    };
    float rough = 0;
    for (const float x : pack.values) rough = add_term(x, rough);
    if (rough > 0x1p-80F && rough < 0x1p120F) {
      const float bias = 1.125F * rough;
      float running = bias;
      float lost = 0;
      for (const float x : pack.values) {
        const float next = add_term(x, running);
        lost += add_term(x, running - next);
        running = next;
      }
      total_ += running - bias;
      residue_ += lost;
      return;
    }
    bool is_zero = true;
    for (const float x : pack.values) is_zero &= x == 0;
    if (is_zero) return;
    for (const double x : pack.values) total_ = kSquares ? fma(x, x, total_) : total_ + fabs(x);
  }

  NormKind kind_;
  double total_ = 0;
  float residue_ = 0;
  uint32_t largest_ = 0;
};

}  // namespace shardwise::cuda
