// How a warp combines a piece of several buffers, in order, into each of several others.
#pragma once

#include "kernels/accumulator.hpp"
#include "kernels/cuda/peer_buffers.cuh"

namespace shardwise::p2p {

using namespace shardwise::cuda;

// The arithmetic of a reduction.
struct Arithmetic {
  Op op;
  int ranks;
  double scale;
  // The scale again, so that the combiner for floats needs no fp64.
  float narrow_scale = static_cast<float>(scale);
};

// Combines fp32, bf16 and fp16, computing in fp32.
struct FloatCombiner {
  template <class Buffers>
  static SW_ELEMENT void combine(const Buffers& sources, const Buffers& results, Piece piece,
                                 const Arithmetic& how) {
    const auto load = [&](auto at) { return fetch_batch<4>(sources, 0, piece.first, at); };
    const bool all_aligned = sources.aligned_at(0) && results.aligned_at(0);
    walk<1>(piece.count, all_aligned, load, [&](auto at, const auto& batch) {
      auto total = combine_packs(how.op, batch, sources, piece.first, at);
      if (how.op == Op::kAvg) {
        for (float& x : total.values) x /= static_cast<float>(how.ranks);
      }
      if (how.narrow_scale != 1) {
        for (float& x : total.values) x *= how.narrow_scale;
      }
      store_each(total, results, piece.first, at);
    });
  }
};

// Combines the other types, one element at a time. Training sends little of them.
struct PlainCombiner {
  template <class Buffers>
  static SW_ELEMENT void combine(const Buffers& sources, const Buffers& results, Piece piece,
                                 const Arithmetic& how) {
    with_accumulator(sources.dtype(), how.op, [&]<class T, class Accumulator>() {
#pragma unroll 1
      for (size_t i = piece.first + lane_index(); i < piece.first + piece.count; i += kWarp) {
        const auto at = [&](const Buffers& buffers, int k) -> T& {
          return *static_cast<T*>(buffers.slice(k, i, 1).data);
        };
        auto total = static_cast<Accumulator>(at(sources, 0));
#pragma unroll 1
        for (int k = 1; k < sources.count(); ++k) {
          total = combine_elements(how.op, total, static_cast<Accumulator>(at(sources, k)));
        }
        const auto result = static_cast<T>(finish_total(total, how.op, how.ranks, how.scale));
#pragma unroll 1
        for (int k = 0; k < results.count(); ++k) at(results, k) = result;
      }
    });
  }
};

}  // namespace shardwise::p2p
