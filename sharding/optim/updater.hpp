// The second pass: steps this rank's shards, and publishes the new weights.
#pragma once

#include "sharding/optim/offload.hpp"
#include "sharding/optim/state.hpp"

namespace shardwise {

class Updater {
 public:
  Updater(const EngineContext& context, const GradShards& sums, Weights& weights,
          OptimizerState& state);

  // A reduced gradient, where the optimizer reads it.
  Buffer gradient(size_t bucket) const;

  // Applies the verdict to the gradients themselves. Pointers are to device memory.
  void clip(const ClipResult* clip_result, Stream stream);
  struct Mode {
    // The verdict has been applied already.
    bool is_clipped;
    // What the program has written to the weights is taken into the masters first.
    bool reconciles;
  };
  // Collective.
  void update(const ClipResult* clip_result, const double* uses, Mode mode, Stream stream);

  void count_memory(MemoryUse& use) const;

 private:
  struct Task {
    size_t bucket;
    Update update;
    // The sums, for the device's kernels.
    TensorTable sums;
  };

  // Returns the stream on which it ends.
  Stream run(Task& task, bool reconciles, Stream stream);

  EngineContext s_;
  const GradShards& sums_;
  Weights& weights_;
  OptimizerState& state_;
  std::optional<Offload> offload_;
  Memory group_of_;
  Memory coefficients_;
  std::vector<Task> tasks_;
};

}  // namespace shardwise
