// The optimizers on 8-bit state. Each block is decoded, stepped in fp32 and encoded in one pass.
#include "kernels/cuda/peer_buffers.cuh"
#include "kernels/cuda/sent_weights.cuh"

namespace shardwise::cuda {
namespace {

constexpr Codec kCodec1 = Codec::kSquareRoot;
constexpr Codec kCodec2 = Codec::kFourthRoot;

struct EncodedUpdateArgs {
  TableView params;
  EncodedState state;
  PeerBufferArray flat_copies;
  const Coefficients* coefficients;
  SentWeights sent;
};

struct Inputs {
  Raw<kQuad> weight, gradient, base;
  RawRecord correction, moment1, moment2;
};

// Steps a quad, stores its state, and returns its new weights.
SW_ELEMENT Raw<kQuad> step_quad(const Inputs& inputs, const Coefficients& c,
                                const EncodedState& state, uint32_t block_seed, Quad at) {
  const Dtype type = inputs.weight.dtype;
  const bool is_corrected = type != Dtype::kF32;
  const auto drawn = [&](int e) {
    return draw(block_seed, static_cast<Ints>(at.first % kBlockSize + e) * kGoldenStep);
  };
  Pack<kQuad> weight = decode(inputs.weight);
  const Pack<kQuad> gradient = decode(inputs.gradient);
  Pack<kQuad> moment1 = decode_quad(inputs.moment1, kCodec1, at);
  Pack<kQuad> moment2 = decode_quad(inputs.moment2, kCodec2, at);
  Ints correction[kQuad] = {};
#pragma unroll
  for (int e = 0; e < kQuad; ++e) {
    if (is_corrected) {
      weight[e] =
          corrected(weight[e], code_in(inputs.correction.codes, e, Codec::kCorrection), type);
    }
    update_element(c.rule, c, gradient[e], weight[e], moment1[e], moment2[e]);
    if (!is_corrected) continue;
    const CorrectedWeight split = split_master(weight[e], drawn(e), type);
    weight[e] = split.weight;
    correction[e] = split.correction;
  }

  const auto dither = [&](int e) { return dither_of(drawn(e)); };
  if (is_corrected) {
    store_codes(state.correction, Codec::kCorrection, at, [&](int e) { return correction[e]; });
  }
  if (c.rule != Rule::kSgd) encode_quad(moment1, state.moment1, kCodec1, at, dither);
  if (c.rule == Rule::kAdam) encode_quad(moment2, state.moment2, kCodec2, at, dither);
  return encode(weight, type);
}

template <bool kSends>
SW_KERNEL(encoded_update_kernel, EncodedUpdateArgs, 2) {
  if (warp_index() >= args.params.pieces) return;
  const Located piece = locate(args.params);
  const Coefficients c =
      for_the_warp([&] { return args.coefficients[args.params.entries[piece.piece.entry].param]; });
  const SentPiece sent(kSends ? args.sent : SentWeights{}, piece.flat_offset, piece.values);
  if (kSends && c.rule == Rule::kSkip) sent.send_unchanged();
  if (c.rule == Rule::kSkip) return;
  const bool steps = c.rule != Rule::kPublish;
  const Buffer params = piece.values;
  const EncodedState state = args.state.from(piece.flat_offset);
  const uint32_t seed = c.seed + piece.flat_offset / kBlockSize;

  const auto load = [&](Quad at) {
    return Inputs{fetch(params, at),
                  fetch(state.grads, at, steps),
                  sent.fetch_base(at),
                  fetch_record(state.correction, Codec::kCorrection, at,
                               steps && params.dtype != Dtype::kF32),
                  fetch_record(state.moment1, kCodec1, at, steps && c.rule != Rule::kSgd),
                  fetch_record(state.moment2, kCodec2, at, c.rule == Rule::kAdam)};
  };
  walk_quads<kSends ? 1 : 2>(params.count, load, [&](Quad at, const Inputs& inputs) {
    const Raw<kQuad> weight =
        steps ? step_quad(inputs, c, state, seed + at.first / kBlockSize, at) : inputs.weight;
    if (steps) store(weight, params.data, at);
    if (kSends) sent.send(decode(weight), inputs.base, at);
#pragma unroll 1
    for (int k = 0; k < args.flat_copies.count(); ++k) {
      store(weight, args.flat_copies.slice(k, piece.flat_offset, 0).data, at);
    }
  });
}

}  // namespace

void CudaKernels::update_encoded(const Update& u, Stream stream) {
  const EncodedUpdateArgs args{u.params.view(), *u.encoded, PeerBufferArray(u.flat_copies),
                               u.coefficients, u.sent.value_or(SentWeights{})};
  const size_t blocks = block_count(u.params);
  if (u.sent) return launch<encoded_update_kernel<true>>(device(), blocks, stream, args);
  launch<encoded_update_kernel<false>>(device(), blocks, stream, args);
}

}  // namespace shardwise::cuda
