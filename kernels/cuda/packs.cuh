// How a warp walks a piece of a tensor, and moves packs of its elements in 16-byte accesses.
//
// Types are run-time values: a branch on one is uniform and costs nothing beside the memory
// traffic, and each kernel is compiled once for all types.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "core/cuda/launch.cuh"
#include "kernels/cuda/cuda_kernels.hpp"

#define SW_ELEMENT __device__ __forceinline__

namespace shardwise::cuda {

constexpr int kWarp = 32;
constexpr int kPack = 8;
static_assert(kThreads == kPiecesPerBlock * kWarp);

SW_ELEMENT float splat(float x) { return x; }
SW_ELEMENT float square_root(float x) { return sqrtf(x); }
SW_ELEMENT float clamp(float x, float limit) { return limit < fabsf(x) ? copysignf(limit, x) : x; }
template <class T>
SW_ELEMENT T choose(bool condition, T yes, T no) {
  return condition ? yes : no;
}

#include "kernels/element_math.inl"

SW_ELEMENT size_t warp_index(size_t block = blockIdx.x) {
  return block * kPiecesPerBlock + threadIdx.x / kWarp;
}
SW_ELEMENT unsigned lane_index() { return threadIdx.x % kWarp; }

// One lane looks a value up for the whole warp.
template <class LookUp>
SW_ELEMENT auto for_the_warp(const LookUp& look_up) {
  decltype(look_up()) value{};
  if (lane_index() == 0) value = look_up();
  uint32_t words[sizeof value / 4];
  static_assert(sizeof words == sizeof value);
  memcpy(words, &value, sizeof value);
  for (uint32_t& word : words) word = __shfl_sync(~0U, word, 0);
  memcpy(&value, words, sizeof value);
  return value;
}

// This warp's piece of a table.
struct Located {
  Piece piece;
  Buffer values;
  size_t flat_offset;
};

SW_ELEMENT Located locate(const TableView& table, size_t block = blockIdx.x) {
  return for_the_warp([&] {
    const Piece piece = table.piece(warp_index(block));
    return Located{piece, table.slice(piece), table.flat_offset(piece)};
  });
}

// This warp's piece of `count` elements that have no table. It may be empty.
SW_ELEMENT Piece plain_piece(size_t count) {
  const size_t first = min(warp_index() * kPieceSize, count);
  return {0, first, min(count - first, size_t{kPieceSize})};
}

inline size_t plain_blocks(size_t count) { return divide_up(count, kPieceSize * kPiecesPerBlock); }

template <class... Pointers>
SW_HOST_DEVICE bool aligned(const Pointers*... pointers) {
  return (reinterpret_cast<uintptr_t>(pointers) | ...) % 16 == 0;
}

// Several flat buffers as a kernel argument. More than fit in it must be evenly spaced.
class FlatArray {
 public:
  FlatArray(std::span<const void* const> bases, Dtype dtype)
      : count_(static_cast<int>(bases.size())), dtype_(dtype) {
    const auto address = [&](int k) { return static_cast<const std::byte*>(bases[k]); };
    if (count_ > kListed) stride_ = address(1) - address(0);
    for (int k = 0; k < count_; ++k) {
      all_aligned_ &= aligned(bases[k]);
      if (k < kListed) bases_[k] = address(k);
      require(count_ <= kListed || address(k) == address(0) + k * stride_,
              "a kernel takes at most ", kListed, " unevenly spaced buffers");
    }
  }

  SW_ELEMENT int count() const { return count_; }
  SW_ELEMENT Dtype dtype() const { return dtype_; }
  SW_ELEMENT Buffer slice(int k, size_t first, size_t count) const {
    const std::byte* base = count_ > kListed ? bases_[0] + k * stride_ : bases_[k];
    return {element(base, first, dtype_), count, dtype_};
  }
  SW_ELEMENT bool aligned_at(size_t offset) const {
    return count_ == 0 || (all_aligned_ && offset * size_of(dtype_) % 16 == 0);
  }

 private:
  static constexpr int kListed = 16;

  const std::byte* bases_[kListed] = {};
  ptrdiff_t stride_ = 0;
  int count_;
  Dtype dtype_;
  bool all_aligned_ = true;
};

template <int kWidth>
struct Width {
  static constexpr int kValue = kWidth;
};

// Calls step(index, width) so that the warp covers `count` elements: in packs if every array that
// the step touches is aligned, and one element a lane otherwise and at the ragged end.
template <class Step>
SW_ELEMENT void walk(size_t count, bool all_aligned, const Step& step) {
  const unsigned end = count;
  const unsigned packed = all_aligned ? end / kPack * kPack : 0;
  for (unsigned i = lane_index() * kPack; i < packed; i += kWarp * kPack) step(i, Width<kPack>());
  for (unsigned i = packed + lane_index(); i < end; i += kWarp) step(i, Width<1>());
}

// The warp copies words `first` to `end`, with several loads in flight before the first store.
template <class Word>
SW_ELEMENT void copy_words(const void* from, void* to, unsigned first, unsigned end) {
  constexpr unsigned kInFlight = 4;
#pragma unroll 1
  for (unsigned i = first + lane_index(); i < end; i += kInFlight * kWarp) {
    Word words[kInFlight];
#pragma unroll
    for (unsigned k = 0; k < kInFlight; ++k) {
      if (i + k * kWarp < end) words[k] = static_cast<const Word*>(from)[i + k * kWarp];
    }
#pragma unroll
    for (unsigned k = 0; k < kInFlight; ++k) {
      if (i + k * kWarp < end) static_cast<Word*>(to)[i + k * kWarp] = words[k];
    }
  }
}

// The warp copies a piece of any type, bit for bit.
SW_ELEMENT void copy_piece(ConstBuffer from, void* to) {
  const unsigned bytes = from.bytes();
  const unsigned packed = aligned(from.data, to) ? bytes / 16 * 16 : 0;
  copy_words<uint4>(from.data, to, 0, packed / 16);
  if (size_of(from.dtype) >= 4) return copy_words<uint32_t>(from.data, to, packed / 4, bytes / 4);
  if (size_of(from.dtype) == 2) return copy_words<uint16_t>(from.data, to, packed / 2, bytes / 2);
  copy_words<uint8_t>(from.data, to, packed, bytes);
}

template <int kWidth>
struct Pack {
  float values[kWidth];

  SW_ELEMENT float& operator[](int i) { return values[i]; }
  SW_ELEMENT float operator[](int i) const { return values[i]; }
};

// Elements as they were in memory. Fetching all of a step's arrays before decoding any keeps their
// loads in flight together.
template <int kWidth>
struct Raw {
  uint32_t words[kWidth];
  Dtype dtype;
};

SW_ELEMENT Raw<kPack> fetch(ConstBuffer from, unsigned index, Width<kPack> /*width*/) {
  const auto* at = reinterpret_cast<const uint4*>(element(from.data, index, from.dtype));
  const uint4 a = at[0];
  uint4 b = {};
  if (from.dtype == Dtype::kF32) b = at[1];
  return {{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}, from.dtype};
}

SW_ELEMENT Raw<1> fetch(ConstBuffer from, unsigned index, Width<1> /*width*/) {
  if (from.dtype == Dtype::kF32)
    return {{static_cast<const uint32_t*>(from.data)[index]}, from.dtype};
  return {{static_cast<const uint16_t*>(from.data)[index]}, from.dtype};
}

template <int kWidth>
SW_ELEMENT Pack<kWidth> decode(const Raw<kWidth>& raw) {
  const auto half = [&](int i) { return static_cast<uint16_t>(raw.words[i / 2] >> i % 2 * 16); };
  Pack<kWidth> pack;
  if (raw.dtype == Dtype::kF32) {
    for (int i = 0; i < kWidth; ++i) pack[i] = __uint_as_float(raw.words[i]);
  } else if (raw.dtype == Dtype::kBF16) {
    for (int i = 0; i < kWidth; ++i) pack[i] = __uint_as_float(uint32_t{half(i)} << 16);
  } else {
    for (int i = 0; i < kWidth; ++i) pack[i] = __half2float(__ushort_as_half(half(i)));
  }
  return pack;
}

template <int kWidth>
SW_ELEMENT Raw<kWidth> encode(const Pack<kWidth>& pack, Dtype dtype) {
  Raw<kWidth> raw{{}, dtype};
  const auto put = [&](int i, uint32_t half) { raw.words[i / 2] |= half << i % 2 * 16; };
  if (dtype == Dtype::kF32) {
    for (int i = 0; i < kWidth; ++i) raw.words[i] = __float_as_uint(pack[i]);
  } else if (dtype == Dtype::kBF16) {
    for (int i = 0; i < kWidth; ++i) put(i, __bfloat16_as_ushort(__float2bfloat16_rn(pack[i])));
  } else {
    for (int i = 0; i < kWidth; ++i) put(i, __half_as_ushort(__float2half_rn(pack[i])));
  }
  return raw;
}

SW_ELEMENT void store(const Raw<kPack>& raw, void* to, unsigned index) {
  auto* at = reinterpret_cast<uint4*>(element(to, index, raw.dtype));
  const uint32_t* w = raw.words;
  at[0] = {w[0], w[1], w[2], w[3]};
  if (raw.dtype == Dtype::kF32) at[1] = {w[4], w[5], w[6], w[7]};
}

SW_ELEMENT void store(const Raw<1>& raw, void* to, unsigned index) {
  if (raw.dtype == Dtype::kF32) {
    static_cast<uint32_t*>(to)[index] = raw.words[0];
  } else {
    static_cast<uint16_t*>(to)[index] = raw.words[0];
  }
}

template <int kWidth>
SW_ELEMENT void store(const Pack<kWidth>& pack, Buffer to, unsigned index) {
  store(encode(pack, to.dtype), to.data, index);
}

// Stores a pack at `offset + index` of every buffer.
template <int kWidth, class Buffers>
SW_ELEMENT void store_each(const Pack<kWidth>& pack, const Buffers& to, size_t offset,
                           unsigned index) {
  if (to.count() == 0) return;
  const Raw<kWidth> raw = encode(pack, to.dtype());
  for (int k = 0; k < to.count(); ++k) store(raw, to.slice(k, offset, 0).data, index);
}

// Combines the packs at `offset + index` of every buffer, in order.
template <int kWidth, class Buffers>
SW_ELEMENT Pack<kWidth> combine_packs(Op op, const Buffers& from, size_t offset, unsigned index,
                                      Width<kWidth> width) {
  const auto source = [&](int k) { return fetch(from.slice(k, offset, 0), index, width); };
  const Raw<kWidth> first = source(0);
  Raw<kWidth> next = from.count() > 1 ? source(1) : first;
  Pack<kWidth> total = decode(first);
  for (int k = 1; k < from.count(); ++k) {
    const Raw<kWidth> current = next;
    if (k + 1 < from.count()) next = source(k + 1);
    const Pack<kWidth> values = decode(current);
    for (int i = 0; i < kWidth; ++i) total[i] = combine_elements(op, total[i], values[i]);
  }
  return total;
}

}  // namespace shardwise::cuda
