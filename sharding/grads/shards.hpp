// The first pass: sums buckets over the ranks into this rank's fp32 shards, and measures their norm
// as it goes.
#pragma once

#include "sharding/context.hpp"

namespace shardwise {

class GradShards {
 public:
  // Collective.
  explicit GradShards(const EngineContext& context);

  // Adds every rank's `whole`, on the engine's stream. Collective.
  void add(size_t bucket, Buffer whole, const std::string& label);
  // Stores the norm of this rank's slices of the sums. Those that got nothing become zero.
  void measure(double* norm, Stream stream);
  // The next gradients start new sums.
  void forget() { std::fill(started_.begin(), started_.end(), false); }

  // On the host if gradients are offloaded.
  Buffer shard(size_t bucket) const { return shards_[bucket]; }
  void count_memory(MemoryUse& use) const;

 private:
  // Where a reduction leaves its result.
  Buffer on_device(size_t bucket) const;
  Buffer own_slice(Buffer shard) const;
  PeerBuffers in_rank_order(const PeerBuffers& sources) const;
  void copy_across(size_t bucket, Buffer to, Buffer from);
  double* norms(size_t bucket) const { return norms_.data<double>() + first_blocks_[bucket]; }

  EngineContext s_;
  Arena shards_;
  Arena transit_;
  std::vector<TensorTable> slices_;
  // One more than there are buckets.
  std::vector<size_t> first_blocks_ = {0};
  Memory norms_;
  std::vector<bool> started_;
};

}  // namespace shardwise
