// The kernels that each device implements. They trust their arguments: TensorList, the
// communicator and the engine check them.
#pragma once

#include "kernels/optimizer.hpp"
#include "kernels/tensor_table.hpp"

namespace shardwise {

// to = scale * from, or to += scale * from.
struct ScaleAdd {
  float scale = 1;
  bool accumulate = false;

  SW_HOST_DEVICE bool is_copy(Dtype from, Dtype to) const {
    return from == to && scale == 1 && !accumulate;
  }
};

// Buffers of one type and layout, perhaps in other ranks' memory.
struct PeerBuffers {
  std::vector<void*> data = {};
  Dtype dtype = Dtype::kF32;
  // Then a link is the limit, and a reduction leaves most of the GPU to other work.
  bool is_on_other_gpus = false;
};

// Where a kernel leaves the norms of fixed blocks of a table; Kernels::block_count says how many.
struct BlockNorms {
  double p = 2;
  // Null: nowhere.
  double* norms = nullptr;
};

// The first pass of a step: sums `sources` in order and blends the sum into the table's tensors.
// With one source, no copies and no norm it unflattens, into any type; otherwise they are fp32.
struct Reduction {
  TensorTable into;
  PeerBuffers sources;
  ScaleAdd scale_add = {};
  // Also receive the result.
  PeerBuffers copies = {};
  // Of the result.
  BlockNorms measure = {};
};

// The second pass. All tables have tensors of the same counts.
struct Update {
  TensorTable params;
  TensorTable grads;
  TensorTable moment1;
  TensorTable moment2;
  // Indexed by the entries of `params`.
  const Coefficients* coefficients = nullptr;
  // Either receives the new weights.
  TensorTable copies = {};
  PeerBuffers flat_copies = {};
  // The 16-bit weights that were last rounded from fp32 `params`, laid out as `flat_copies`.
  // Wherever the program has written another value there, the step starts from that value.
  ConstBuffer published = {};
};

// One of many conversions that share a launch: to = from, or to += from.
struct Conversion {
  ConstBuffer from;
  Buffer to;
  bool accumulate = false;
};

class Kernels {
 public:
  explicit Kernels(std::shared_ptr<Device> device) : device_(std::move(device)) {}
  virtual ~Kernels() = default;

  Device& device() const { return *device_; }
  TensorTable make_table(std::vector<TableEntry> entries) const;
  virtual size_t block_count(const TensorTable& table) const = 0;

  // Of any type, if it only copies.
  virtual void convert(ConstBuffer from, Buffer to, ScaleAdd scale_add, Stream stream) = 0;
  // No two of them write to the same memory.
  virtual void convert_each(std::span<const Conversion> conversions, Stream stream) = 0;
  // Unless it accumulates, it zeroes from the end of each tensor to the next multiple of
  // `alignment`.
  virtual void flatten(const TensorTable& from, Buffer flat, size_t alignment, ScaleAdd scale_add,
                       Stream stream) = 0;
  virtual void reduce(const Reduction& reduction, Stream stream) = 0;

  virtual void measure(const TensorTable& table, BlockNorms blocks, Stream stream) = 0;
  // The norm of `count` norms, added in a fixed order.
  virtual void fold(BlockNorms parts, size_t count, double* norm, Stream stream) = 0;

  virtual void compute_clip(const ClipInputs& clip_inputs, ClipResult* clip_result,
                            Stream stream) = 0;
  virtual void clip(const TensorTable& table, const ClipResult* clip_result, Stream stream) = 0;
  virtual void prepare(const Preparation& preparation, Stream stream) = 0;
  virtual void update(const Update& update, Stream stream) = 0;
  // Gives fp32 `master` the value of `weights` wherever it does not round to it.
  virtual void reconcile(ConstBuffer weights, Buffer master, Stream stream) = 0;

 private:
  // For a table of so many elements.
  virtual size_t piece_size(size_t elements) const = 0;

  std::shared_ptr<Device> device_;
};

std::shared_ptr<Kernels> open_kernels(const DeviceChoice& choice);

SW_MODULE_API void shardwise_make_gpu_kernels(const std::shared_ptr<Device>& device,
                                              std::shared_ptr<Kernels>& kernels);

}  // namespace shardwise
