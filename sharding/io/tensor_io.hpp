// A parameter's tensors by name: this rank's shards of them, and whole ones to and from one rank.
#pragma once

#include "sharding/optim/state.hpp"

namespace shardwise {

// Consecutive elements of a tensor, from `first` on.
struct ShardView {
  EncodedBuffer values;
  size_t first = 0;
  bool is_on_host = false;
};

class TensorIo {
 public:
  TensorIo(EngineContext& context, const OptimizerState& optimizer);

  // One of the tensors that state.h names. It throws if the parameter has no such tensor.
  StateSpec spec(size_t param, const std::string& name) const;
  // The tensors that a checkpoint stores: the master or else the weights, then the optimizer's.
  std::vector<StateSpec> saved(size_t param) const;
  // The count and type of a whole tensor.
  Buffer shape(size_t param, const std::string& name) const;
  // This rank's shard of a tensor, or all of one that is not sharded.
  ShardView shard(size_t param, const std::string& name) const;

  // The same for a column of the state table.
  ShardView shard_in(std::string_view column, size_t param, bool is_pinned) const;

  // These fill `values`, in host or device memory, and need no other rank. The engine's work on the
  // tensor must be done, and they block until their own is.
  void read(size_t param, const std::string& name, void* values, Stream stream);
  void read_shards(std::string_view column, size_t param, Dtype dtype, void* values) const;
  // Stores the sum of `parts` as fp32. The count of `values` is in bytes.
  void add_up(const std::vector<Buffer>& parts, Buffer values, Stream stream);

  // These are collective and blocking, and take the root's `values`, in host or device memory.
  void get(size_t param, const std::string& name, void* values, int root, Stream stream);
  void set(size_t param, const std::string& name, const void* values, int root, Stream stream);
  // Sets all weights to rank 0's `data`.
  void initialize(Stream stream);

 private:
  // Every copy of the tensor that this rank has, and so must change when it is set.
  std::vector<ShardView> copies(size_t param, const std::string& name) const;

  // The part of a parameter that a rank of the shard group has in a column, at the address that
  // stands for it on this rank.
  EncodedBuffer part_in(std::string_view column, size_t param, int owner) const;
  bool has_sent_weights(size_t param) const {
    return ctx_.state.held(tensor::kSentWeights, ctx_.layout.placement(param).bucket).count > 0;
  }
  // Reads the master of such a parameter, which is ahead of its weights.
  void read_master_ahead(size_t param, void* values) const;
  // The whole weights of a parameter up to stage 2, with what the caller has written to them.
  Buffer written_weights(size_t param) const;
  // Passes `count` values in host or device memory through the transfer buffer, where `change` may
  // queue work on each chunk, given the index of its first element.
  void change_in_chunks(void* values, size_t count, Stream stream,
                        const std::function<void(Buffer chunk, size_t first)>& change);

  EngineContext& ctx_;
  const OptimizerState& optimizer_;
  // Whole tensors pass through this buffer, a chunk at a time.
  Memory transfer_;
};

// All that lasts from step to step, in an engine that is idle.
struct EngineState {
  const EngineContext& context;
  const TensorIo& tensors;
  OptimizerState& optimizer;
  // In device memory.
  Scaler::Progress* scaler;
  // Differs between any two states of one engine.
  uint64_t version;
};

}  // namespace shardwise
