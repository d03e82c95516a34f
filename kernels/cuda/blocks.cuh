// How a warp moves a codec's blocks to and from values and records.
//
// Half a warp has a block, and each of its lanes a *quad* of four adjacent elements. So a warp
// covers a *span* of 128 elements with one access to each array, and a block's largest magnitude
// takes four shuffles. All lanes must call these functions together, even those past the end.
#pragma once

#include "kernels/cuda/packs.cuh"

namespace shardwise::cuda {

using Floats = float;
using Ints = int32_t;

SW_ELEMENT Ints ints(int32_t x) { return x; }
SW_ELEMENT Ints as_ints(float x) { return __float_as_int(x); }
SW_ELEMENT float as_floats(Ints x) { return __int_as_float(x); }
SW_ELEMENT Ints truncated(float x) { return static_cast<Ints>(x); }
SW_ELEMENT float to_floats(Ints x) { return static_cast<float>(x); }
SW_ELEMENT Ints least(Ints a, Ints b) { return min(a, b); }
SW_ELEMENT Ints greatest(Ints a, Ints b) { return max(a, b); }
SW_ELEMENT Ints shift_left(Ints x, int bits) { return x << bits; }
SW_ELEMENT Ints shift_right(Ints x, int bits) { return x >> bits; }
SW_ELEMENT float magnitude(float x) { return fabsf(x); }
SW_ELEMENT float with_sign(float size, float sign) { return copysignf(size, sign); }
SW_ELEMENT float at_most(float x, float limit) { return x < limit ? x : limit; }

#include "kernels/codec_math.inl"

constexpr int kQuad = 4;
constexpr unsigned kBlockLanes = kBlockSize / kQuad;
constexpr unsigned kSpan = kWarp * kQuad;

// A lane's quad in a piece of `end` elements. Elements from there on read as 0, and are not
// written.
struct Quad {
  static constexpr int kWidth = kQuad;
  unsigned first;
  unsigned end;

  SW_ELEMENT unsigned lane_in_block() const { return first % kBlockSize / kQuad; }
  SW_ELEMENT bool has_record() const { return first / kBlockSize * kBlockSize < end; }
  // Whether one access can move the quad of an array.
  SW_ELEMENT bool is_whole(const void* at, Dtype dtype) const {
    return first + kQuad <= end && reinterpret_cast<uintptr_t>(at) % (kQuad * size_of(dtype)) == 0;
  }
};

// As `walk`: calls use(quad, load(quad)) over `count` elements, and loads kDepth spans at a time.
template <int kDepth, class Load, class Use>
SW_ELEMENT void walk_quads(size_t count, const Load& load, const Use& use) {
  const unsigned end = count;
#pragma unroll 1
  for (unsigned first = 0; first < end; first += kDepth * kSpan) {
    const auto quad = [&](int k) { return Quad{first + k * kSpan + kQuad * lane_index(), end}; };
    decltype(load(Quad{})) loaded[kDepth];
#pragma unroll
    for (int k = 0; k < kDepth; ++k) loaded[k] = load(quad(k));
#pragma unroll
    for (int k = 0; k < kDepth; ++k) {
      if (first + k * kSpan < end) use(quad(k), loaded[k]);
    }
  }
}

SW_ELEMENT Raw<kQuad> fetch(ConstBuffer from, Quad quad, bool is_wanted = true) {
  Raw<kQuad> raw{{}, from.dtype};
  const void* at = element(from.data, quad.first, from.dtype);
  const bool is_wide = from.dtype == Dtype::kF32;
  if (!is_wanted) return raw;
  if (!quad.is_whole(at, from.dtype)) {
#pragma unroll
    for (int e = 0; e < kQuad; ++e) {
      const uint32_t word = fetch(from, Single{quad.first + e}, quad.first + e < quad.end).words[0];
      if (is_wide) raw.words[e] = word;
      if (!is_wide) raw.words[e / 2] |= word << e % 2 * 16;
    }
    return raw;
  }
  if (is_wide) {
    const uint4 words = *static_cast<const uint4*>(at);
    return {{words.x, words.y, words.z, words.w}, from.dtype};
  }
  const uint2 words = *static_cast<const uint2*>(at);
  return {{words.x, words.y}, from.dtype};
}

SW_ELEMENT void store(const Raw<kQuad>& raw, void* to, Quad quad) {
  void* at = element(to, quad.first, raw.dtype);
  const bool is_wide = raw.dtype == Dtype::kF32;
  const uint32_t* w = raw.words;
  if (!quad.is_whole(at, raw.dtype)) {
#pragma unroll
    for (int e = 0; e < kQuad; ++e) {
      const Raw<1> one{{is_wide ? w[e] : w[e / 2] >> e % 2 * 16}, raw.dtype};
      if (quad.first + e < quad.end) store(one, to, Single{quad.first + e});
    }
  } else if (is_wide) {
    *static_cast<uint4*>(at) = {w[0], w[1], w[2], w[3]};
  } else {
    *static_cast<uint2*>(at) = {w[0], w[1]};
  }
}

// A lane's part of a record: a word of codes, and on a block's first lane the scale. Only the first
// half of a block's lanes have a word of kInt4.
struct RawRecord {
  uint32_t codes;
  float scale;
};

SW_ELEMENT bool has_word(Codec codec, Quad quad) {
  return quad.has_record() && quad.lane_in_block() * sizeof(uint32_t) < code_bytes(codec);
}
SW_ELEMENT uint32_t* word_at(const void* records, Codec codec, Quad quad) {
  return reinterpret_cast<uint32_t*>(record_at(records, quad.first, codec)) + quad.lane_in_block();
}
SW_ELEMENT bool has_scale(Codec codec, Quad quad) {
  return quad.has_record() && quad.lane_in_block() == 0 && codec != Codec::kCorrection;
}
SW_ELEMENT float* scale_at(const void* records, Codec codec, Quad quad) {
  return reinterpret_cast<float*>(record_at(records, quad.first, codec) + code_bytes(codec));
}

SW_ELEMENT RawRecord fetch_record(const void* records, Codec codec, Quad quad,
                                  bool is_wanted = true) {
  return {is_wanted && has_word(codec, quad) ? *word_at(records, codec, quad) : 0,
          is_wanted && has_scale(codec, quad) ? *scale_at(records, codec, quad) : 0};
}

// Returns the code of element `e` of the quad, from a word of whole bytes.
SW_ELEMENT Ints code_in(uint32_t word, int e, Codec codec) {
  const uint32_t top = word << (24 - 8 * e);
  return codec == Codec::kFourthRoot ? top >> 24 : static_cast<Ints>(top) >> 24;
}

SW_ELEMENT Pack<kQuad> decode_quad(RawRecord raw, Codec codec, Quad quad) {
  const float scale = __shfl_sync(~0U, raw.scale, lane_index() - quad.lane_in_block());
  if (codec == Codec::kInt4) {  // Each code goes to the high half of its byte.
    const uint32_t theirs = __shfl_xor_sync(~0U, raw.codes, kBlockLanes / 2);
    raw.codes = quad.lane_in_block() < kBlockLanes / 2 ? raw.codes << 4 : theirs;
  }
  Pack<kQuad> pack;
#pragma unroll
  for (int e = 0; e < kQuad; ++e) {
    pack[e] =
        value_of(codec, code_in(raw.codes, e, codec) >> (codec == Codec::kInt4 ? 4 : 0), scale);
  }
  return pack;
}

// Stores code(e) for each element of the quad.
template <class Code>
SW_ELEMENT void store_codes(void* records, Codec codec, Quad quad, const Code& code) {
  uint32_t word = 0;
#pragma unroll
  for (int e = 0; e < kQuad; ++e) word |= (code(e) & 255U) << 8 * e;
  if (codec == Codec::kInt4) {
    word &= 0x0F0F0F0F;
    word |= __shfl_xor_sync(~0U, word, kBlockLanes / 2) << 4;
  }
  if (has_word(codec, quad)) *word_at(records, codec, quad) = word;
}

// Stores the quad's part of a record, and returns the values that it decodes to. dither(e) gives
// that of element e.
template <class Dither>
SW_ELEMENT Pack<kQuad> encode_quad(const Pack<kQuad>& pack, void* records, Codec codec, Quad quad,
                                   const Dither& dither) {
  Ints largest = 0;
  for (const float x : pack.values) largest = max(largest, magnitude_bits(x));
  for (unsigned step = 1; step < kBlockLanes; step *= 2) {
    largest = max(largest, __shfl_xor_sync(~0U, largest, step));
  }
  const BlockScale block = scale_for(codec, largest);
  Pack<kQuad> decoded;
  store_codes(records, codec, quad, [&](int e) {
    const Ints code = code_of(codec, before_scaling(codec, pack[e]), block, dither(e));
    decoded[e] = value_of(codec, code_in(code, 0, codec), block.scale);
    return code;
  });
  if (has_scale(codec, quad)) *scale_at(records, codec, quad) = block.scale;
  return decoded;
}

// As above, and rounds to the nearest code.
SW_ELEMENT Pack<kQuad> encode_quad(const Pack<kQuad>& pack, const EncodedBuffer& to, Quad quad) {
  return encode_quad(pack, to.data, to.codec(), quad, [](int /*e*/) { return 0.5F; });
}

}  // namespace shardwise::cuda
