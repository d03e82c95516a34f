// How a warp finds its piece of the work, and copies one.
#pragma once

#include "core/cuda/launch.cuh"
#include "kernels/cuda/cuda_kernels.hpp"

#define SW_ELEMENT __device__ __forceinline__

namespace shardwise::cuda {

constexpr int kWarp = 32;
static_assert(kThreads == kPiecesPerBlock * kWarp);

// Launches a kernel on the given GPU, which need not be the current one.
template <auto kKernel, class Args>
void launch(const Device& device, size_t blocks, Stream stream, const Args& args) {
  const OnDevice scope(device.index());
  launch<kKernel>(blocks, stream, args);
}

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

// The pieces of a buffer that has no table.
struct Pieces {
  size_t elements;
  size_t piece_size;

  SW_HOST_DEVICE size_t count() const { return divide_up(elements, piece_size); }
  size_t blocks() const { return divide_up(count(), kPiecesPerBlock); }
  // Returns a piece, which is empty if `index` is past the last.
  SW_ELEMENT Piece at(size_t index) const {
    const size_t first = min(index * piece_size, elements);
    return {0, first, min(elements - first, piece_size)};
  }
};

inline Pieces pieces_of(size_t elements) { return {elements, piece_size_for(elements)}; }

template <class... Pointers>
SW_HOST_DEVICE bool aligned(const Pointers*... pointers) {
  return (reinterpret_cast<uintptr_t>(pointers) | ...) % 16 == 0;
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

}  // namespace shardwise::cuda
