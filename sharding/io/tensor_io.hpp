// A parameter's tensors by name: this rank's shards of them, and whole ones to and from one rank.
#pragma once

#include "sharding/optim/updater.hpp"

namespace shardwise {

// Consecutive elements of a tensor, from `first` on.
struct ShardView {
  Buffer values;
  size_t first = 0;
  bool is_on_host = false;
};

class TensorIo {
 public:
  TensorIo(const EngineContext& context, const Weights& weights, const OptimizerState& state,
           const Updater& updater);

  // All that a parameter has, as in state.h.
  std::vector<std::string> names(size_t param) const;
  // Those that last from step to step and follow from no other: the master or the weights, then
  // the optimizer's.
  std::vector<std::string> lasting_names(size_t param) const;
  // The count and type of a whole tensor. It throws if there is no such tensor.
  Buffer shape(size_t param, const std::string& name) const;
  // For a tensor that is not sharded, all of it.
  ShardView shard(size_t param, const std::string& name) const;

  // These are collective and blocking, and take the root's `values`, in host or device memory.
  void get(size_t param, const std::string& name, void* values, int root, Stream stream);
  void set(size_t param, const std::string& name, const void* values, int root, Stream stream);
  // Sets all weights to rank 0's `data`.
  void initialize(Stream stream);

  void count_memory(MemoryUse& use) const { use.buffers += transfer_.bytes(); }

 private:
  bool is_sharded(size_t param, const std::string& name) const;
  // All that this rank has to change with the tensor.
  std::vector<ShardView> holdings(size_t param, const std::string& name) const;

  EngineContext s_;
  const Weights& weights_;
  const OptimizerState& state_;
  const Updater& updater_;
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
