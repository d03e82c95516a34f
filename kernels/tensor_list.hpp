// A caller's list of tensors, behind sw_tensor_list. It runs the kernels on them, with the argument
// checks and the scratch memory that they need.
#pragma once

#include "kernels/kernels.hpp"

namespace shardwise {

class TensorList;

// The lists of an update besides the parameters, as in sw_update_args.
struct UpdateLists {
  TensorList* grads = nullptr;
  TensorList* moment1 = nullptr;
  TensorList* moment2 = nullptr;
  TensorList* copies = nullptr;
  int64_t* steps = nullptr;
};

class TensorList {
 public:
  // Each tensor's flat offset is a multiple of `alignment` elements. 0 means 16 bytes in any type
  // that the tensors can be flattened to.
  TensorList(std::shared_ptr<Kernels> kernels, std::span<const Buffer> tensors, size_t alignment);

  Kernels& kernels() const { return *kernels_; }
  size_t offset(size_t index) const;

  void flatten(void* flat, Dtype dtype, ScaleAdd scale_add, Stream stream);
  void unflatten(const void* flat, Dtype dtype, ScaleAdd scale_add, Stream stream);
  void norm(double p, double* norm, Stream stream);
  void clip(const ClipInputs& clip_inputs, Stream stream);
  // Takes an optimizer step on this list, which holds the parameters.
  void update(const UpdateLists& lists, const Optimizer& optimizer, const ClipInputs& clip_inputs,
              Stream stream);

  // Fills an array in device memory with every rank's norm, given this rank's in its place.
  using GatherNorms = std::function<void(double* norms)>;
  // Computes the norm of this list together with those of the other ranks.
  void sharded_norm(double p, double* norm, int rank, int ranks, const GatherNorms& gather,
                    Stream stream);

 private:
  struct Scalars {
    ClipResult clip_result;
    Optimizer optimizer;
  };
  struct Scratch {
    Memory scalars;
    Memory block_norms;
    Memory coefficients;
    std::vector<Memory> rank_norms;
  };

  void check_flat(ConstBuffer flat, ScaleAdd scale_add, Stream stream) const;
  void check_trainable(const char* role) const;
  // Throws unless `other` can take part in an update of this list, as its `role`.
  void check_like_params(const TensorList* other, const char* role, bool is_moment) const;
  const ClipResult* compute_clip(const ClipInputs& clip_inputs, Stream stream);

  std::shared_ptr<Kernels> kernels_;
  size_t alignment_;
  size_t flat_count_ = 0;
  // A bit for each type in the list.
  unsigned dtypes_ = 0;
  // A fingerprint of the tensors' counts, so that comparing two lists takes no walk over them.
  uint64_t shape_;
  std::shared_ptr<Scratch> scratch_;
  TensorTable table_;
};

}  // namespace shardwise
