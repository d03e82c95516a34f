// The kernels that each device implements. They trust their arguments: TensorList, the
// communicator and the engine check them.
#pragma once

#include <optional>

#include "core/encoding.hpp"
#include "kernels/checksum.hpp"
#include "kernels/optimizer.hpp"
#include "kernels/tensor_table.hpp"

namespace shardwise {

// How a kernel writes its result: to = scale * from, or to += scale * from.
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
  // If set, a link limits the speed, so a reduction leaves most of the GPU to other work.
  bool is_on_other_gpus = false;
  // The sources of a reduction may have these too, which are decoded and added after `data`. That
  // then has one fp32 buffer at most, and every tensor of the reduction starts a block.
  EncodedRows addends = {};
};

// An array of partial p-norms, one for each fixed block of a table. Kernels::block_count says how
// many there are.
struct BlockNorms {
  double p = 2;
  // Null if no norm is wanted.
  double* norms = nullptr;

  NormKind kind() const { return norms != nullptr ? norm_kind(p) : NormKind::kNone; }
};

// A tensor as the norms of the blocks that lie wholly in it, and the elements around those.
struct NormParts {
  const double* blocks = nullptr;
  size_t block_count = 0;
  ConstBuffer head = {};
  ConstBuffer tail = {};
};

// The first pass of a step: sums `sources` in order, and scales the sum into the tensors of `into`.
// With one source and nothing else to do it unflattens, into any type. Otherwise `into` is fp32, or
// bf16, in which case the norm is of the rounded sum.
struct Reduction {
  TensorTable into;
  PeerBuffers sources;
  ScaleAdd scale_add = {};
  // Flat buffers that also receive the result.
  PeerBuffers copies = {};
  // Where to leave the partial norms of the result.
  BlockNorms measure = {};
  // If this is one of many in a pass, the bytes of all their tables on this machine. From that the
  // host tells whether the result would stay in its cache.
  size_t pass_bytes = 0;
  // For accumulating in bf16: a flat buffer of bf16 with what rounding has taken from the sum. It
  // is added too, and replaced, so that the errors of many passes do not add up.
  void* carry = nullptr;
  // If set, the sum of the sources is encoded into these flat records, and nothing else is written.
  // The sources and the tensors are then as with addends.
  EncodedBuffer records = {};

  bool has_codec() const { return sources.addends.rows > 0 || records.count > 0; }
};

// An update's gradients and 8-bit state, as flat buffers in which every tensor starts a block.
struct EncodedState {
  // In bf16 for 16-bit parameters, and otherwise in fp32.
  ConstBuffer grads;
  // The records of kCorrection, which 16-bit parameters have, of kSquareRoot and of kFourthRoot.
  void* correction;
  void* moment1;
  void* moment2;

  SW_HOST_DEVICE EncodedState from(size_t first) const {
    const auto at = [first](void* records, Codec codec) {
      return records != nullptr ? record_at(records, first, codec) : nullptr;
    };
    return {grads.slice(first, grads.count - first), at(correction, Codec::kCorrection),
            at(moment1, Codec::kSquareRoot), at(moment2, Codec::kFourthRoot)};
  }
};

// Weights that are encoded for the other ranks as they are updated. Both buffers are flat, and
// every tensor starts a block.
struct SentWeights {
  // They get the new weights, and may be the update's own tensors.
  Buffer weights;
  // A linear codec's records of `weights`, also of those that do not step. With a base they have
  // the differences from it, or zeros if `*is_off`, and `weights` end as the receivers decode them.
  EncodedBuffer records;
  const bool* is_off = nullptr;

  SW_HOST_DEVICE SentWeights slice(size_t first, size_t count) const {
    return {weights.slice(first, count), records.slice(first, count), is_off};
  }
  SW_HOST_DEVICE bool has_base() const { return records.base.count > 0; }
};

// The second pass of a step: the optimizer's update. All tables have tensors of the same counts.
struct Update {
  TensorTable params;
  TensorTable grads;
  TensorTable moment1;
  TensorTable moment2;
  // The coefficients of each parameter, indexed by TableEntry::param of `params`.
  const Coefficients* coefficients = nullptr;
  // Where else the new weights are written: in tensors, or in flat buffers.
  TensorTable copies = {};
  PeerBuffers flat_copies = {};
  // The 16-bit weights that were last rounded from fp32 `params`, laid out as `flat_copies`.
  // Wherever the program has written another value there, the step starts from that value.
  ConstBuffer published = {};
  // As Reduction::pass_bytes, of `params`.
  size_t pass_bytes = 0;
  // If set, it takes the place of `grads` and the moments. There is then no `copies` or
  // `published`, and `flat_copies` have the type of `params`.
  std::optional<EncodedState> encoded = {};
  // If set, it takes the place of `copies` and `flat_copies`.
  std::optional<SentWeights> sent = {};
};

// Gives a master the values that the program has written to the weights: those that differ from
// `known`, which may be the master itself. There the correction, if there is one, becomes zero.
struct WrittenWeights {
  ConstBuffer weights;
  ConstBuffer known;
  Buffer master;
  void* correction = nullptr;

  SW_HOST_DEVICE WrittenWeights slice(size_t first, size_t count) const {
    return {weights.slice(first, count), known.slice(first, count), master.slice(first, count),
            correction != nullptr ? record_at(correction, first, Codec::kCorrection) : nullptr};
  }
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
  const std::shared_ptr<Device>& shared_device() const { return device_; }
  TensorTable make_table(std::vector<TableEntry> entries) const;
  // A block is this many consecutive pieces of a table, which may be of several tensors.
  virtual size_t pieces_per_block() const = 0;
  size_t block_count(const TensorTable& table) const {
    return divide_up(table.view().pieces, pieces_per_block());
  }
  // Describes the table's tensor `entry` for `sum_powers`. `blocks` are the table's norms.
  NormParts norm_parts(const TensorTable& table, size_t entry, const double* blocks) const;

  // Casts and scales one buffer into another. A plain copy may be of any type.
  virtual void convert(ConstBuffer from, Buffer to, ScaleAdd scale_add, Stream stream) = 0;
  // Runs many conversions, no two of which write to the same memory.
  virtual void convert_each(std::span<const Conversion> conversions, Stream stream) = 0;
  // Writes a table's tensors to their offsets in `flat`. Unless it accumulates, it zeroes from the
  // end of each tensor to the next multiple of `alignment`.
  virtual void flatten(const TensorTable& from, Buffer flat, size_t alignment, ScaleAdd scale_add,
                       Stream stream) = 0;
  virtual void reduce(const Reduction& reduction, Stream stream) = 0;

  // Stores floats in any encoding. With kCorrection it writes the base too. The base of a linear
  // codec has the type of the floats. If `*is_off`, in device memory, a linear codec stores zeros.
  void encode(ConstBuffer from, const EncodedBuffer& to, Stream stream,
              const bool* is_off = nullptr) {
    if (to.codec() == Codec::kNone) return convert(from, to.stored(), {}, stream);
    encode_blocks(from, to, is_off, stream);
  }
  // The reverse. `to` may be the base of a linear codec.
  void decode(const EncodedBuffer& from, Buffer to, Stream stream) {
    if (from.codec() == Codec::kNone) return convert(from.stored(), to, {}, stream);
    decode_blocks(from, to, stream);
  }

  // Computes the norm of each block of a table.
  virtual void measure(const TensorTable& table, BlockNorms blocks, Stream stream) = 0;
  // Combines `count` partial norms into one, in a fixed order.
  virtual void fold(BlockNorms parts, size_t count, double* norm, Stream stream) = 0;

  // For each of `count` tensors, stores the sum of its magnitudes to the power of p, or for an
  // infinite p the largest. `take_roots` turns such sums into norms. All is in device memory.
  virtual void sum_powers(const NormParts* tensors, size_t count, double p, double* sums,
                          Stream stream) = 0;
  virtual void take_roots(const double* sums, size_t count, double p, double* norms,
                          Stream stream) = 0;

  // Runs ClipInputs::compute_clip on the device.
  virtual void compute_clip(const ClipInputs& clip_inputs, ClipResult* clip_result,
                            Stream stream) = 0;
  // Multiplies and clamps a table's gradients in place, as `clip_result` says.
  virtual void clip(const TensorTable& table, const ClipResult* clip_result, Stream stream) = 0;
  // Computes each parameter's coefficients for `update`.
  virtual void prepare(const Preparation& preparation, Stream stream) = 0;
  virtual void update(const Update& update, Stream stream) = 0;
  // Gives fp32 `master` the value of `weights` wherever it does not round to it.
  virtual void reconcile(ConstBuffer weights, Buffer master, Stream stream) = 0;
  virtual void take_writes(const WrittenWeights& written, Stream stream) = 0;
  virtual void checksum(const Checksum& checksum, Stream stream) = 0;

 private:
  virtual void encode_blocks(ConstBuffer from, const EncodedBuffer& to, const bool* is_off,
                             Stream stream) = 0;
  virtual void decode_blocks(const EncodedBuffer& from, Buffer to, Stream stream) = 0;
  // Returns the elements in each piece of a table that has `elements` in all.
  virtual size_t piece_size(size_t elements) const = 0;

  std::shared_ptr<Device> device_;
};

std::shared_ptr<Kernels> open_kernels(const DeviceChoice& choice);

SW_MODULE_API void shardwise_make_gpu_kernels(const std::shared_ptr<Device>& device,
                                              std::shared_ptr<Kernels>& kernels);

}  // namespace shardwise
