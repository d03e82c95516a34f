// The optimizer step. One kernel for each bucket unscales and clips this rank's shard of the
// gradient, steps the master, casts it, and writes the new weights to the ranks that keep them. If
// the weights travel encoded, the same kernel encodes them.
#pragma once

#include "sharding/grads/shards.hpp"
#include "sharding/optim/offload.hpp"
#include "sharding/optim/state.hpp"
#include "sharding/weights/weights.hpp"

namespace shardwise {

class Updater {
 public:
  Updater(EngineContext& context, const GradShards& grads, Weights& weights, OptimizerState& state);

  // Applies the clip factor to the gradients themselves. Pointers are to device memory.
  void clip(const ClipResult* clip_result, Stream stream);
  struct Mode {
    // `clip` has been called already.
    bool is_clipped;
    // What the program has written to the weights is taken into the masters first.
    bool reconciles;
  };
  // Collective.
  void update(const ClipResult* clip_result, const double* uses, Mode mode, Stream stream);

 private:
  // The update of one bucket.
  struct Task {
    size_t bucket;
    Update update;
    // The reduced gradient, for the device's kernels even if the update is offloaded.
    TensorTable reduced;
  };

  Update update_of(size_t bucket, const std::vector<Fragment>& fragments) const;
  Memory make_seeds() const;
  // Returns the stream on which it ends.
  Stream run(Task& task, const ClipResult* clip_result, bool reconciles, Stream stream);

  EngineContext& ctx_;
  Weights& weights_;
  OptimizerState& state_;
  std::optional<Offload> offload_;
  // For each parameter: its group, with 8-bit state its seed, and the coefficients of its step.
  Memory group_of_;
  Memory seeds_;
  Memory coefficients_;
  std::vector<Task> tasks_;
};

}  // namespace shardwise
