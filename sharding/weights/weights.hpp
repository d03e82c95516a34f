// The weights that a rank keeps from step to step: whole, or at stage 3 its shard.
#pragma once

#include "sharding/context.hpp"

namespace shardwise {

class Weights {
 public:
  // Collective.
  explicit Weights(const EngineContext& context);

  // All that this rank keeps of a bucket, and its shard of that.
  Buffer held(size_t bucket) const { return buckets_[bucket]; }
  Buffer shard(size_t bucket) const;

  // These are collective.
  // Copies every rank's shard of each member to its place in `whole`.
  void gather(std::span<const Member> members, void* whole, const std::string& label,
              Stream stream);
  // Takes rank 0's values in `whole`, which it overwrites on the others.
  void adopt(size_t bucket, void* whole, Stream stream);
  // Has `write` queue new values for the shard, there and in the buffers that it is given, and then
  // brings every rank's whole weights up to date. Returns the stream on which that ends.
  Stream publish(size_t bucket, Stream stream, const Communicator::WindowUser& write);
  // The same for new values in `values`, which may be the shard.
  void publish(size_t bucket, ConstBuffer values, Stream stream);
  // Makes `stream` wait for the publications so far.
  void finish_publishing(Stream stream);
  // Gives the caller's buffers rank 0's values.
  void sync_buffers(Stream stream);

  void count_memory(MemoryUse& use) const;

 private:
  bool gathers_in_background() const;
  void write_back(size_t bucket, Buffer from, Stream stream);

  EngineContext s_;
  Arena buckets_;
  Arena flat_buffers_;
  // The caller's tensors in each bucket, if they are buffers or are to follow the weights.
  std::vector<TensorTable> followers_;
};

}  // namespace shardwise
