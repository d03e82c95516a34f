// How an update encodes its new weights for the other ranks, while it has them in registers.
#pragma once

#include "kernels/cuda/blocks.cuh"

namespace shardwise::cuda {

// A warp's piece of the SentWeights. All lanes must call its methods together.
class SentPiece {
 public:
  // `params` is the same piece of the update's tensors.
  SW_ELEMENT SentPiece(const SentWeights& all, size_t offset, ConstBuffer params)
      : sent_(all.slice(offset, params.count)),
        is_on_(all.is_off == nullptr || !*all.is_off),
        is_apart_(sent_.weights.data != params.data) {}

  SW_ELEMENT Raw<kQuad> fetch_base(Quad at) const {
    return fetch({sent_.records.base.data, 0, sent_.weights.dtype}, at, sent_.has_base());
  }

  // Rounds a quad of new weights to their type, and stores them and their codes.
  SW_ELEMENT void send(const Pack<kQuad>& fresh, const Raw<kQuad>& raw_base, Quad at) const {
    const Pack<kQuad> base = decode(raw_base);
    Pack<kQuad> weight = decode(encode(fresh, sent_.weights.dtype));
    Pack<kQuad> values;
    for (int e = 0; e < kQuad; ++e) {
      values[e] = is_on_ && at.first + e < at.end ? difference(weight[e], base[e]) : 0;
    }
    const Pack<kQuad> decoded = encode_quad(values, sent_.records, at);
    for (int e = 0; sent_.has_base() && e < kQuad; ++e) weight[e] = base[e] + decoded[e];
    if (is_apart_) store(weight, sent_.weights, at);
  }

  // Sends the whole piece of a parameter that does not step.
  SW_ELEMENT void send_unchanged() const {
    walk_quads<1>(
        sent_.weights.count,
        [&](Quad at) {
          return RawPair{fetch(sent_.weights, at), fetch_base(at)};
        },
        [&](Quad at, const auto& raws) { send(decode(raws.first), raws.second, at); });
  }

 private:
  SentWeights sent_;
  bool is_on_;
  bool is_apart_;
};

}  // namespace shardwise::cuda
