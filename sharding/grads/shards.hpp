// The reduce-scatter: sums each bucket over the ranks into this rank's shard.
//
// Every rank sums one slice of the bucket, reading it from all ranks in rank order, and writes the
// result to each replica of its shard. The same kernel leaves the norm of each block of the slice,
// so that the step needs no further pass over the gradients to clip them.
//
// The sum is taken in fp32. With 8-bit state that of 16-bit gradients is then kept in bf16, and
// from a step's second pass on a *carry* keeps what that rounding takes.
#pragma once

#include "sharding/grads/idle_sums.hpp"
#include "sharding/grads/param_norms.hpp"

namespace shardwise {

class GradShards {
 public:
  // Collective.
  GradShards(EngineContext& context, IdlePages& pages);

  // Adds every rank's `whole` bucket to the shard, on the engine's stream. Collective.
  void add(size_t bucket, Buffer whole, const std::string& label);
  // After a pass's reductions, on the engine's stream. Sums that have got nothing become zero, and
  // any rank may then read them all. Collective.
  void end_pass();
  // Stores the norm of this rank's slices of the sums. Collective if they have been edited.
  void measure(double* norm, Stream stream);
  // Whether this step has sums. After `forget` the next gradients start new ones.
  bool has_begun() const { return std::ranges::count(started_, true) > 0; }
  void forget() {
    started_.assign(started_.size(), false);
    edited_.assign(edited_.size(), false);
    carried_.assign(carried_.size(), false);
  }
  // The sums are this step's, and the caller is about to change them.
  void begin_edit();
  // This rank will not look at the sums again before the next pass that reduces. Their memory may
  // be given back, after the work now on the engine's stream.
  void free();
  // Throws after that.
  void expect_not_freed(const char* call) const;
  // In a new engine, whose sums are zeros with or without their pages.
  void give_back_zeros() { idle_.note_done(); }
  size_t idle_bytes() const { return idle_.bytes(); }
  size_t carry_bytes() const { return carries_.bytes(); }

  // The bytes of the sums of all ranks on this machine.
  size_t bytes_on_machine() const { return bytes_on_machine_; }
  const ParamNorms& param_norms() const { return *param_norms_; }
  // The name of the sums in the state table.
  const char* tensor() const { return tensor_; }
  // The sum so far. It is on the host if gradients are offloaded.
  Buffer shard(size_t bucket) const { return ctx_.state.held(tensor_, bucket); }

 private:
  // Where a reduction leaves its result.
  Buffer on_device(size_t bucket) const;
  Buffer own_slice(Buffer sum) const;
  // What this rank adds a pass's sum to: its slice, or all of the shard if the replicas' slices
  // come encoded.
  Buffer added_part(Buffer sum) const {
    return ctx_.config.compresses_for_replicas ? sum : own_slice(sum);
  }
  // Readies the carry of that part for a pass that accumulates, or returns null if it needs none.
  void* carry_for(size_t bucket);
  void add_with_encoded_replicas(size_t bucket, Reduction reduction, const std::string& label);
  PeerBuffers in_rank_order(const PeerBuffers& sources) const;
  // Takes the blocks' norms of the sums that have been edited.
  void measure_edited(Stream stream);
  // Copies between the device and the host, if gradients are offloaded.
  void copy_across(size_t bucket, Buffer to, Buffer from);
  double* norms(size_t bucket) const { return norms_.data<double>() + first_blocks_[bucket]; }

  EngineContext& ctx_;
  const char* tensor_;
  size_t bytes_on_machine_;
  IdlePages& pages_;
  IdleSums idle_;
  bool is_freed_ = false;
  // With offloaded gradients, the one shard that is on the device.
  Arena transit_;
  // For each bucket, this rank's slice: where a reduction leaves it, and where it then stays.
  std::vector<TensorTable> slices_;
  std::vector<TensorTable> kept_slices_;
  // If the replicas' slices come encoded: the records of a shard, and each bucket's whole shard.
  Memory sum_records_;
  std::vector<TensorTable> whole_shards_;
  Arena carries_;
  // Where each bucket's blocks start in `norms_`, and then where the last one's end.
  std::vector<size_t> first_blocks_ = {0};
  Memory norms_;
  std::optional<ParamNorms> param_norms_;
  // For each bucket: whether it has a sum in this step, whether it has a carry, and whether its
  // norms are out of date.
  std::vector<bool> started_;
  std::vector<bool> carried_;
  std::vector<bool> edited_;
};

}  // namespace shardwise
