// The kernels on a GPU, and how their work is cut into pieces. Each method is defined beside its
// kernel.
#pragma once

#include "core/cuda/runtime.hpp"
#include "kernels/kernels.hpp"

namespace shardwise::cuda {

// A warp takes one piece, so a small tensor does not occupy a whole block.
constexpr size_t kMaxPieceSize = 2048;
constexpr size_t kPiecesPerBlock = 8;
// The SMs of an H100. The GPU at hand is not asked, since a norm's bits depend on the pieces' size.
constexpr size_t kSms = 132;

// Returns the piece size for a launch over `elements`. Pieces shrink until each SM has three
// blocks, or until looking one up would cost a share of its traffic. A rank's slice of a 25 MiB
// bucket of fp32, on 8 ranks, then has 200 blocks.
inline size_t piece_size_for(size_t elements) {
  constexpr size_t kMinPieceSize = 512;
  size_t size = kMaxPieceSize;
  while (size > kMinPieceSize && elements < 3 * kSms * kPiecesPerBlock * size) size /= 2;
  return size;
}

class CudaKernels final : public Kernels {
 public:
  using Kernels::Kernels;

  size_t pieces_per_block() const override { return kPiecesPerBlock; }

  void convert(ConstBuffer from, Buffer to, ScaleAdd scale_add, Stream stream) override;
  void convert_each(std::span<const Conversion> conversions, Stream stream) override;
  void flatten(const TensorTable& from, Buffer flat, size_t alignment, ScaleAdd scale_add,
               Stream stream) override;
  void reduce(const Reduction& reduction, Stream stream) override;
  void measure(const TensorTable& table, BlockNorms blocks, Stream stream) override;
  void fold(BlockNorms parts, size_t count, double* norm, Stream stream) override;
  void sum_powers(const NormParts* tensors, size_t count, double p, double* sums,
                  Stream stream) override;
  void take_roots(const double* sums, size_t count, double p, double* norms,
                  Stream stream) override;
  void compute_clip(const ClipInputs& clip_inputs, ClipResult* clip_result, Stream stream) override;
  void clip(const TensorTable& table, const ClipResult* clip_result, Stream stream) override;
  void prepare(const Preparation& preparation, Stream stream) override;
  void update(const Update& update, Stream stream) override;
  void reconcile(ConstBuffer weights, Buffer master, Stream stream) override;
  void take_writes(const WrittenWeights& written, Stream stream) override;
  void checksum(const Checksum& checksum, Stream stream) override;

 private:
  void encode_blocks(ConstBuffer from, const EncodedBuffer& to, const bool* is_off,
                     Stream stream) override;
  void decode_blocks(const EncodedBuffer& from, Buffer to, Stream stream) override;
  void update_encoded(const Update& update, Stream stream);
  size_t piece_size(size_t elements) const override { return piece_size_for(elements); }
};

}  // namespace shardwise::cuda
