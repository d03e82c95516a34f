// The weights that a rank keeps from step to step: whole, or at stage 3 its shard.
#pragma once

#include "comm/reads/host_gathers.hpp"
#include "sharding/context.hpp"

namespace shardwise {

class Weights {
 public:
  explicit Weights(EngineContext& context);

  // All that this rank keeps of a bucket, and its shard of that.
  Buffer held(size_t bucket) const { return ctx_.state.held(tensor::kWeights, bucket); }
  Buffer shard(size_t bucket) const { return ctx_.state.shard(tensor::kWeights, bucket); }
  // As tensor::kSentWeights. It is empty unless the bucket's weights travel as differences.
  Buffer sent(size_t bucket) const { return ctx_.state.held(tensor::kSentWeights, bucket); }
  // What an update of the bucket writes, if its weights travel encoded. `is_skipped` is in device
  // memory.
  std::optional<SentWeights> encoding_of(size_t bucket, const bool* is_skipped) const;
  // Does that encoding alone, after the weights have changed in any other way.
  void encode(size_t bucket, const bool* is_skipped, Stream stream);

  // Stage 3: makes a unit whole, on the gather stream. It needs no other rank to do the same,
  // unless the context says that gathers need agreement.
  void gather_unit(size_t unit, void* whole);
  // Stage 3: every rank is at the same point of its program, whatever it has gathered before.
  void note_agreement();

  // These are collective.
  // Copies every rank's shard of a bucket to `whole`, and never encodes it.
  void gather(size_t bucket, void* whole, Stream stream);
  // Takes rank 0's values in `whole`, which it overwrites on the others. `look` gets this rank's
  // part of them while the shard still has the old ones.
  void adopt(size_t bucket, void* whole, Stream stream,
             const std::function<void(ConstBuffer)>& look);
  // Has `write` queue new values for the shard, there and in the buffers that it is given, and then
  // brings every rank's whole weights up to date. Returns the stream on which that ends.
  Stream publish(size_t bucket, Stream stream, const Communicator::WindowUser& write);
  // Publishes `values` as the new shard, which they may be already.
  void publish(size_t bucket, ConstBuffer values, Stream stream);
  // Moves every rank's weights by the differences that their owners have encoded. Returns the
  // stream on which that ends.
  Stream publish_difference(size_t bucket, Stream stream);
  // Makes `stream` wait for the publications so far.
  void finish_publishing(Stream stream);
  // Gives the caller's buffers rank 0's values.
  void sync_buffers(Stream stream);

  // With `write_back`, takes what the caller has written to its own tensors.
  void read_back(size_t bucket, Stream stream);

 private:
  void run_gathers(size_t unit, std::vector<Collective> calls);
  void copy_mapped_shards(const Collective& call, Stream stream);
  bool gathers_in_background() const;
  void write_back(size_t bucket, Buffer from, Stream stream);

  EngineContext& ctx_;
  // The caller's tensors in each bucket, if they are buffers or are to follow the weights.
  std::vector<TensorTable> callers_tensors_;
  // Between hosts that share no memory. Only the gather stream uses it.
  std::optional<reads::HostGathers> host_gathers_;
  // With `compress`, all ranks' records of the bucket or the unit that is being gathered.
  Memory records_;
};

}  // namespace shardwise
