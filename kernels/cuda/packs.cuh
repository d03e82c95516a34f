// How a warp walks a piece of a tensor, and moves its elements in 16-byte accesses.
//
// A warp takes a *tile* of 256 elements at a time, of which each lane has a *pack* of eight: four
// from each half of the tile. In fp32 that is two accesses, each of 512 adjacent bytes for the
// warp. In a 16-bit type it is one such access: even lanes take eight elements of the first half,
// odd lanes eight of the second, and neighbours swap four. So every access uses whole sectors.
//
// Types are run-time values: a branch on one is uniform and costs nothing beside the memory
// traffic, and each kernel is compiled once for all types.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "kernels/cuda/warp.cuh"

namespace shardwise::cuda {

constexpr int kPack = 8;
constexpr unsigned kTile = kWarp * kPack;

SW_ELEMENT float splat(float x) { return x; }
SW_ELEMENT float square_root(float x) { return sqrtf(x); }
SW_ELEMENT float clamp(float x, float limit) { return limit < fabsf(x) ? copysignf(limit, x) : x; }
template <class T>
SW_ELEMENT T choose(bool condition, T yes, T no) {
  return condition ? yes : no;
}

#include "kernels/element_math.inl"

// The tile that starts at element `first`. Elements from `end` on read as 0, and are not written.
struct Tile {
  static constexpr int kWidth = kPack;
  unsigned first;
  unsigned end;
};

// One element, which one lane handles.
struct Single {
  static constexpr int kWidth = 1;
  unsigned index;
};

// The warp covers `count` elements by calling use(at, load(at)), where `at` is a Tile if every
// array that they touch is aligned, and a Single otherwise and for the last few. A stream of
// accesses reaches the memory's speed only with about 32 KiB in flight on each SM. So it loads
// kDepth tiles before it uses the first.
template <int kDepth, class Load, class Use>
SW_ELEMENT void walk(size_t count, bool all_aligned, const Load& load, const Use& use) {
  const unsigned end = count;
  const unsigned tiled = all_aligned ? end / kPack * kPack : 0;
#pragma unroll 1
  for (unsigned first = 0; first < tiled; first += kDepth * kTile) {
    decltype(load(Tile{})) loaded[kDepth];
#pragma unroll
    for (int k = 0; k < kDepth; ++k) loaded[k] = load(Tile{first + k * kTile, tiled});
#pragma unroll
    for (int k = 0; k < kDepth; ++k) {
      if (first + k * kTile < tiled) use(Tile{first + k * kTile, tiled}, loaded[k]);
    }
  }
#pragma unroll 1
  for (unsigned i = tiled + lane_index(); i < end; i += kWarp) use(Single{i}, load(Single{i}));
}

template <int kWidth>
struct Pack {
  float values[kWidth];

  SW_ELEMENT float& operator[](int i) { return values[i]; }
  SW_ELEMENT float operator[](int i) const { return values[i]; }
};

// A lane's elements as they are in memory. Nothing waits for a load until it is decoded.
template <int kWidth>
struct Raw {
  uint32_t words[kWidth];
  Dtype dtype;
};

// Two things that `walk` loads together.
template <class First, class Second>
struct RawPair {
  First first;
  Second second;
};
template <class First, class Second>
RawPair(First, Second) -> RawPair<First, Second>;

// The first element of a lane's first access in a tile.
SW_ELEMENT unsigned place_in(Tile tile, Dtype dtype) {
  const unsigned lane = lane_index();
  return tile.first + (dtype == Dtype::kF32 ? 4 * lane : lane % 2 * (kTile / 2) + lane / 2 * kPack);
}

SW_ELEMENT uint4* words_at(const void* data, unsigned index, Dtype dtype) {
  const unsigned offset = index << (dtype == Dtype::kF32 ? 2 : 1);
  return reinterpret_cast<uint4*>(element(data, offset, Dtype::kU8));
}

// How many 16-byte words lie between the halves of a tile of fp32.
constexpr unsigned kHalfTileWords = kTile / 2 / 4;

// Loads a lane's part of a tile, or gives zeros if it is not wanted.
SW_ELEMENT Raw<kPack> fetch(ConstBuffer from, Tile tile, bool is_wanted = true) {
  const unsigned index = place_in(tile, from.dtype);
  const uint4* at = words_at(from.data, index, from.dtype);
  uint4 a = {};
  uint4 b = {};
  if (is_wanted && index < tile.end) a = at[0];
  if (is_wanted && from.dtype == Dtype::kF32 && index + kTile / 2 < tile.end)
    b = at[kHalfTileWords];
  return {{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}, from.dtype};
}

SW_ELEMENT Raw<1> fetch(ConstBuffer from, Single at, bool is_wanted = true) {
  Raw<1> raw{{}, from.dtype};
  if (is_wanted && from.dtype == Dtype::kF32) {
    raw.words[0] = static_cast<const uint32_t*>(from.data)[at.index];
  } else if (is_wanted) {
    raw.words[0] = static_cast<const uint16_t*>(from.data)[at.index];
  }
  return raw;
}

// Takes 16-bit elements from their order in memory to that of a pack, or back.
template <int kWidth>
SW_ELEMENT void swap_with_neighbour(Raw<kWidth>& raw) {
  if constexpr (kWidth == kPack) {
    const bool is_odd = lane_index() % 2 == 1;
    uint32_t* w = raw.words;
    for (int i = 0; i < 2; ++i) {
      const uint32_t theirs = __shfl_xor_sync(~0U, is_odd ? w[i] : w[i + 2], 1);
      w[i] = is_odd ? theirs : w[i];
      w[i + 2] = is_odd ? w[i + 2] : theirs;
    }
  }
}

// Converts loaded elements to fp32. For a tile, all lanes must call this, or `encode`, together.
template <int kWidth>
SW_ELEMENT Pack<kWidth> decode(Raw<kWidth> raw) {
  Pack<kWidth> pack;
  if (raw.dtype == Dtype::kF32) {
    for (int i = 0; i < kWidth; ++i) pack[i] = __uint_as_float(raw.words[i]);
    return pack;
  }
  swap_with_neighbour(raw);
  const auto half = [&](int i) { return static_cast<uint16_t>(raw.words[i / 2] >> i % 2 * 16); };
  if (raw.dtype == Dtype::kBF16) {
    for (int i = 0; i < kWidth; ++i) pack[i] = __uint_as_float(uint32_t{half(i)} << 16);
  } else {
    for (int i = 0; i < kWidth; ++i) pack[i] = __half2float(__ushort_as_half(half(i)));
  }
  return pack;
}

template <int kWidth>
SW_ELEMENT Raw<kWidth> encode(const Pack<kWidth>& pack, Dtype dtype) {
  Raw<kWidth> raw{{}, dtype};
  if (dtype == Dtype::kF32) {
    for (int i = 0; i < kWidth; ++i) raw.words[i] = __float_as_uint(pack[i]);
    return raw;
  }
  // One instruction converts a pair.
  for (int i = 0; i < kWidth; i += 2) {
    const float second = pack[kWidth > 1 ? i + 1 : i];
    if (dtype == Dtype::kBF16) {
      const __nv_bfloat162 pair = __floats2bfloat162_rn(pack[i], second);
      memcpy(&raw.words[i / 2], &pair, sizeof pair);
    } else {
      const __half2 pair = __floats2half2_rn(pack[i], second);
      memcpy(&raw.words[i / 2], &pair, sizeof pair);
    }
  }
  swap_with_neighbour(raw);
  return raw;
}

SW_ELEMENT void store(const Raw<kPack>& raw, void* to, Tile tile) {
  const unsigned index = place_in(tile, raw.dtype);
  uint4* at = words_at(to, index, raw.dtype);
  const uint32_t* w = raw.words;
  if (index < tile.end) at[0] = {w[0], w[1], w[2], w[3]};
  if (raw.dtype == Dtype::kF32 && index + kTile / 2 < tile.end) {
    at[kHalfTileWords] = {w[4], w[5], w[6], w[7]};
  }
}

SW_ELEMENT void store(const Raw<1>& raw, void* to, Single at) {
  if (raw.dtype == Dtype::kF32) {
    static_cast<uint32_t*>(to)[at.index] = raw.words[0];
  } else {
    static_cast<uint16_t*>(to)[at.index] = raw.words[0];
  }
}

template <class At>
SW_ELEMENT void store(const Pack<At::kWidth>& pack, Buffer to, At at) {
  store(encode(pack, to.dtype), to.data, at);
}

}  // namespace shardwise::cuda
