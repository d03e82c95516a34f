#pragma once

#include "core/cuda/runtime.hpp"
#include "kernels/kernels.hpp"

namespace shardwise::cuda {

// A warp takes one piece, so a small tensor does not occupy a whole block.
constexpr size_t kPieceSize = 2048;
constexpr size_t kPiecesPerBlock = 8;

// Each method is defined beside its kernel.
class CudaKernels final : public Kernels {
 public:
  using Kernels::Kernels;

  size_t block_count(const TensorTable& table) const override {
    return divide_up(table.view().pieces, kPiecesPerBlock);
  }

  void convert(ConstBuffer from, Buffer to, Blend blend, Stream stream) override;
  void flatten(const TensorTable& from, Buffer flat, size_t alignment, Blend blend,
               Stream stream) override;
  void reduce(const Reduction& reduction, Stream stream) override;
  void combine(const Combination& combination, Stream stream) override;
  void measure(const TensorTable& table, BlockNorms blocks, Stream stream) override;
  void fold(BlockNorms parts, size_t count, double* norm, Stream stream) override;
  void judge(const Evidence& evidence, Verdict* verdict, Stream stream) override;
  void clip(const TensorTable& table, const Verdict* verdict, Stream stream) override;
  void prepare(const Preparation& preparation, Stream stream) override;
  void update(const Update& update, Stream stream) override;
  void reconcile(ConstBuffer weights, Buffer master, Stream stream) override;

 private:
  size_t piece_size() const override { return kPieceSize; }
  OnDevice on_device() const { return OnDevice(device().index()); }
};

}  // namespace shardwise::cuda
