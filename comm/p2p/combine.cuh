// How a warp combines a piece of several buffers, in order, into each of several others.
#pragma once

#include "kernels/accumulator.hpp"
#include "kernels/cuda/peer_buffers.cuh"

namespace shardwise::p2p {

using namespace shardwise::cuda;

// Combines fp32, bf16 and fp16, computing in fp32.
struct FloatCombiner {
  template <class Buffers>
  static SW_ELEMENT void combine(const Buffers& sources, const Buffers& results, Piece piece, Op op,
                                 int ranks) {
    const auto load = [&](auto at) { return fetch_batch<4>(sources, 0, piece.first, at); };
    const bool all_aligned = sources.aligned_at(0) && results.aligned_at(0);
    walk<1>(piece.count, all_aligned, load, [&](auto at, const auto& batch) {
      auto total = combine_packs(op, batch, sources, piece.first, at);
      if (op == Op::kAvg) {
        for (float& x : total.values) x /= static_cast<float>(ranks);
      }
      store_each(total, results, piece.first, at);
    });
  }
};

// Combines the other types, one element at a time. Training sends little of them.
template <class T, class Accumulator>
struct PlainCombiner {
  template <class Buffers>
  static SW_ELEMENT void combine(const Buffers& sources, const Buffers& results, Piece piece, Op op,
                                 int ranks) {
#pragma unroll 1
    for (size_t i = piece.first + lane_index(); i < piece.first + piece.count; i += kWarp) {
      const auto at = [&](const Buffers& buffers, int k) -> T& {
        return *static_cast<T*>(buffers.slice(k, i, 1).data);
      };
      Accumulator total = at(sources, 0);
      for (int k = 1; k < sources.count(); ++k) {
        total = combine_elements<Accumulator>(op, total, at(sources, k));
      }
      if (op == Op::kAvg) total /= ranks;
      for (int k = 0; k < results.count(); ++k) at(results, k) = static_cast<T>(total);
    }
  }
};

// Calls visit.operator()<Combiner>() with the combiner for `dtype` and `op`.
template <class Visit>
void with_combiner(Dtype dtype, Op op, const Visit& visit) {
  if (is_trainable(dtype)) return visit.template operator()<FloatCombiner>();
  with_accumulator(dtype, op, [&]<class T, class Accumulator>() {
    visit.template operator()<PlainCombiner<T, Accumulator>>();
  });
}

}  // namespace shardwise::p2p
