// What the caller writes to weights and shards. Writes that are allowed are taken into the engine's
// state, and a WriteMonitor finds the others.
//
// Every call that reads or changes the state has the same shape. It *takes* the writes to the
// buckets that it touches, and after its own changes it *seals* them again.
#pragma once

#include "sharding/engine/graph_capture.hpp"
#include "sharding/weights/write_monitor.hpp"

namespace shardwise {

class CallerWrites {
 public:
  CallerWrites(EngineContext& context, const CallOrder& order, const GraphCapture& graphs,
               Weights& weights, OptimizerState& optimizer);

  // The caller has the address of a shard of the tensor `name`. The first such calls block.
  void note_lent(const std::string& name);
  // Whether the caller may write to master shards between sw_engine_clip and the update.
  bool lends_masters() const { return lends_masters_; }
  // Whether it may be doing so now. A master that differs from the weights is then the newer.
  bool are_masters_open() const { return lends_masters_ && order_.phase() == Phase::kClipped; }
  // Readies the masters for that, in sw_engine_clip and again in sw_engine_reconcile.
  void open_masters(Stream stream);

  // Brings a bucket's weights up to date, and lets the engine change the bucket.
  void take(size_t bucket, Stream stream);
  // The same for all buckets, and their masters are brought up to date too.
  void take_all(Stream stream);
  // For a change that replaces the state, whatever the caller has written.
  void unseal_all(Stream stream);
  // Ends the engine's changes, unless the caller may now write.
  void seal(Stream stream);
  // Stage 3: the caller is done with a whole copy of a bucket, which it may only have read.
  void note_read(size_t bucket, const void* whole, Stream stream);

  // The reduced gradients are sealed while neither the engine nor the caller may change them. Work
  // on `stream` follows the seal, and the engine's stream follows the unsealing.
  void seal_grads(Stream stream);
  void unseal_grads(Stream stream);
  // Freed sums may turn into zeros at any time, so they stay unsealed until there are new ones.
  void note_freed_grads(Stream stream);
  void note_new_grads() { are_grads_freed_ = false; }

  // These are collective, and all ranks must have the same `label`.
  // Before an update: takes the writes to the trained buckets, and has the ranks compare them.
  // That is also the fence after which no rank is reading the old shards.
  void compare_for_step(const std::string& label, Stream stream);
  // Before all weights leave the engine, or those of one parameter. `find_now` must follow.
  void compare_for_export(std::optional<size_t> param, const std::string& label, Stream stream);
  // Stage 3: after a change of these buckets' weights, and before any rank gathers them.
  void announce(const BucketFilter& has_changed, Stream stream) {
    monitor_.announce(has_changed, stream);
  }
  // Only adds up what the ranks have seen so far.
  void compare(const std::string& label, Stream stream) { monitor_.compare(label, stream); }

  // As WriteMonitor's.
  std::optional<Error> find_due(Stream stream) { return monitor_.find_due(stream); }
  std::optional<Error> find_own_due(Stream stream) { return monitor_.find_own_due(stream); }
  std::optional<Error> find_now() { return monitor_.find_now(); }
  void end_step() { has_added_early_ = false; }

 private:
  bool is_trained(size_t bucket) const {
    return ctx_.layout.buckets()[bucket].role == Role::kTrained;
  }
  // Whether the ranks' copies of a bucket come apart when the caller steps its master shards.
  bool is_stepped_in_place(size_t bucket) const {
    return is_trained(bucket) && ctx_.config.keeps_weights() && !optimizer_.has_master(bucket);
  }
  void guard_grads();
  // Gives the monitor the weights of those buckets before that can happen, once in a step.
  void add_early(Stream stream);

  EngineContext& ctx_;
  const CallOrder& order_;
  const GraphCapture& graphs_;
  Weights& weights_;
  OptimizerState& optimizer_;
  WriteMonitor monitor_{ctx_};
  bool lends_masters_;
  // Whether the monitor has this step's weights of the buckets that are stepped in place.
  bool has_added_early_ = false;
  // Whether the reduced gradients are to stay as they are, which is so at first.
  bool are_grads_closed_ = true;
  bool are_grads_freed_ = false;
};

}  // namespace shardwise
