// The reduce-scatter: sums each bucket over the ranks into this rank's fp32 shard.
//
// Every rank sums one slice of the bucket, reading it from all ranks in rank order, and writes the
// result to each replica of its shard. The same kernel leaves the norm of each block of the slice,
// so that the step needs no further pass over the gradients to clip them.
#pragma once

#include "sharding/context.hpp"

namespace shardwise {

class GradShards {
 public:
  // Collective.
  explicit GradShards(EngineContext& context);

  // Adds every rank's `whole` bucket to the shard, on the engine's stream. Collective.
  void add(size_t bucket, Buffer whole, const std::string& label);
  // Stores the norm of this rank's slices of the sums. Those that got nothing become zero.
  void measure(double* norm, Stream stream);
  // The next gradients start new sums.
  void forget() { std::fill(started_.begin(), started_.end(), false); }

  // The sum so far. It is on the host if gradients are offloaded.
  Buffer shard(size_t bucket) const { return ctx_.state.held(tensor_, bucket); }

 private:
  // Where a reduction leaves its result.
  Buffer on_device(size_t bucket) const;
  Buffer own_slice(Buffer sum) const;
  PeerBuffers in_rank_order(const PeerBuffers& sources) const;
  // Copies between the device and the host, if gradients are offloaded.
  void copy_across(size_t bucket, Buffer to, Buffer from);
  double* norms(size_t bucket) const { return norms_.data<double>() + first_blocks_[bucket]; }

  EngineContext& ctx_;
  // The name of the sums in the state table.
  const char* tensor_;
  // With offloaded gradients, the one shard that is on the device.
  Arena transit_;
  std::vector<TensorTable> slices_;
  // Where each bucket's blocks start in `norms_`, and then where the last one's end.
  std::vector<size_t> first_blocks_ = {0};
  Memory norms_;
  // For each bucket: whether it has been reduced in this step.
  std::vector<bool> started_;
};

}  // namespace shardwise
