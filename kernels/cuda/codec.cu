// Values to and from the records of a codec.
#include "kernels/cuda/blocks.cuh"

namespace shardwise::cuda {
namespace {

struct EncodeArgs {
  ConstBuffer from;
  EncodedBuffer to;
  const bool* is_off;
  Pieces pieces;
};

SW_KERNEL(encode_kernel, EncodeArgs, 2) {
  const Piece piece = args.pieces.at(warp_index());
  const ConstBuffer from = args.from.slice(piece.first, piece.count);
  const EncodedBuffer to = args.to.slice(piece.first, piece.count);
  const bool is_on = args.is_off == nullptr || !*args.is_off;
  const bool subtracts = is_linear(to.codec()) && to.base.count > 0;
  const auto load = [&](Quad at) {
    return RawPair{fetch(from, at, is_on),
                   fetch({to.base.data, 0, from.dtype}, at, is_on && subtracts)};
  };
  walk_quads<4>(piece.count, load, [&](Quad at, const auto& raws) {
    Pack<kQuad> values = decode(raws.first);
    if (to.codec() == Codec::kCorrection) {
      const Raw<kQuad> rounded = encode(values, to.base.dtype);
      const Pack<kQuad> weight = decode(rounded);
      store(rounded, to.base.data, at);
      return store_codes(to.data, Codec::kCorrection, at,
                         [&](int e) { return correction_of(values[e], weight[e], rounded.dtype); });
    }
    if (subtracts) {
      const Pack<kQuad> base = decode(raws.second);
      for (int e = 0; e < kQuad; ++e) values[e] = difference(values[e], base[e]);
    }
    encode_quad(values, to, at);
  });
}

struct DecodeArgs {
  EncodedBuffer from;
  Buffer to;
  Pieces pieces;
};

SW_KERNEL(decode_kernel, DecodeArgs, 3) {
  const Piece piece = args.pieces.at(warp_index());
  const EncodedBuffer from = args.from.slice(piece.first, piece.count);
  const Buffer to = args.to.slice(piece.first, piece.count);
  const bool has_base = from.base.count > 0;
  const auto load = [&](Quad at) {
    return RawPair{fetch_record(from.data, from.codec(), at), fetch(from.base, at, has_base)};
  };
  walk_quads<4>(piece.count, load, [&](Quad at, const auto& raws) {
    const Pack<kQuad> base = decode(raws.second);
    Pack<kQuad> values;
    if (from.codec() == Codec::kCorrection) {
      for (int e = 0; e < kQuad; ++e) {
        values[e] =
            corrected(base[e], code_in(raws.first.codes, e, Codec::kCorrection), from.base.dtype);
      }
    } else {
      values = decode_quad(raws.first, from.codec(), at);
      for (int e = 0; has_base && e < kQuad; ++e) values[e] = base[e] + values[e];
    }
    store(encode(values, to.dtype), to.data, at);
  });
}

struct TakeWritesArgs {
  WrittenWeights written;
  Pieces pieces;
};

// An offloaded master is across the bus, so only a quad that has changed touches it.
SW_KERNEL(take_writes_kernel, TakeWritesArgs) {
  const Piece piece = args.pieces.at(warp_index());
  const WrittenWeights w = args.written.slice(piece.first, piece.count);
  const auto load = [&](Quad at) { return RawPair{fetch(w.weights, at), fetch(w.known, at)}; };
  walk_quads<2>(piece.count, load, [&](Quad at, const auto& raws) {
    const Pack<kQuad> weight = decode(raws.first);
    const Pack<kQuad> known = decode(raws.second);
    uint32_t kept_bytes = 0;
    for (int e = 0; e < kQuad; ++e) kept_bytes |= weight[e] == known[e] ? 255U << 8 * e : 0;
    if (kept_bytes == ~0U) return;
    Pack<kQuad> master = decode(fetch(w.master, at));
    for (int e = 0; e < kQuad; ++e) master[e] = weight[e] == known[e] ? master[e] : weight[e];
    store(encode(master, w.master.dtype), w.master.data, at);
    if (w.correction != nullptr) *word_at(w.correction, Codec::kCorrection, at) &= kept_bytes;
  });
}

}  // namespace

void CudaKernels::encode_blocks(ConstBuffer from, const EncodedBuffer& to, const bool* is_off,
                                Stream stream) {
  const Pieces pieces = pieces_of(to.count);
  launch<encode_kernel>(device(), pieces.blocks(), stream, EncodeArgs{from, to, is_off, pieces});
}

void CudaKernels::decode_blocks(const EncodedBuffer& from, Buffer to, Stream stream) {
  const Pieces pieces = pieces_of(from.count);
  launch<decode_kernel>(device(), pieces.blocks(), stream, DecodeArgs{from, to, pieces});
}

void CudaKernels::take_writes(const WrittenWeights& written, Stream stream) {
  const Pieces pieces = pieces_of(written.master.count);
  launch<take_writes_kernel>(device(), pieces.blocks(), stream, TakeWritesArgs{written, pieces});
}

}  // namespace shardwise::cuda
