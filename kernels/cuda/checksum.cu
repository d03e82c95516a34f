// The CUDA kernel for checksums. kernels/checksum.hpp explains them.
#include "kernels/cuda/warp.cuh"

namespace shardwise::cuda {
namespace {

struct ChecksumArgs {
  Checksum checksum;
  Pieces pieces;
};

// Returns this lane's terms of words `first` to `end`, which it loads kWords at a time.
template <unsigned kWords>
SW_ELEMENT uint64_t sum_terms(const Checksum& c, size_t first, size_t end) {
  constexpr unsigned kInFlight = 4;
  constexpr unsigned kStride = kWarp * kWords;
  struct alignas(8 * kWords) Load {
    uint64_t words[kWords];
  };
  uint64_t sum = 0;
#pragma unroll 1
  for (size_t i = first + lane_index() * kWords; i < end; i += kInFlight * kStride) {
    Load loads[kInFlight] = {};
#pragma unroll
    for (unsigned k = 0; k < kInFlight; ++k) {
      const size_t at = i + k * kStride;
      if (at < end) loads[k] = *reinterpret_cast<const Load*>(c.words + at);
    }
#pragma unroll
    for (unsigned k = 0; k < kInFlight; ++k) {
      const size_t at = i + k * kStride;
      for (unsigned w = 0; w < kWords && at < end; ++w) sum += c.term(loads[k].words[w], at + w);
    }
  }
  return sum;
}

SW_KERNEL(checksum_kernel, ChecksumArgs) {
  const Checksum& c = args.checksum;
  const Piece piece = args.pieces.at(warp_index());
  const size_t paired = piece.first + (aligned(c.words + piece.first) ? piece.count / 2 * 2 : 0);
  unsigned long long sum =
      sum_terms<2>(c, piece.first, paired) + sum_terms<1>(c, paired, piece.first + piece.count);
  for (int lanes = kWarp / 2; lanes > 0; lanes /= 2) sum += __shfl_xor_sync(~0U, sum, lanes);
  if (lane_index() == 0 && piece.count > 0) {
    const uint64_t expected = c.expected != nullptr && piece.first == 0 ? *c.expected : 0;
    atomicAdd(reinterpret_cast<unsigned long long*>(c.total), sum * c.factor - expected);
  }
}

}  // namespace

void CudaKernels::checksum(const Checksum& checksum, Stream stream) {
  const Pieces pieces = pieces_of(checksum.count);
  launch<checksum_kernel>(device(), pieces.blocks(), stream, ChecksumArgs{checksum, pieces});
}

}  // namespace shardwise::cuda
