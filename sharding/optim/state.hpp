// The optimizers' settings, their step counts, and the master weights.
#pragma once

#include "sharding/context.hpp"

namespace shardwise {

class OptimizerState {
 public:
  explicit OptimizerState(EngineContext& context);

  // Whether the bucket's master is apart from its weights. If not, `master` is their shard.
  bool has_master(size_t bucket) const {
    return ctx_.state.held(tensor::kMaster, bucket).count > 0;
  }
  // With 8-bit state that has the type of the weights, and 16-bit ones also have a correction.
  Buffer master(size_t bucket) const;
  // The records of a tensor with a codec, or null if the bucket has none.
  void* records(const char* name, size_t bucket) const {
    const Buffer held = ctx_.state.held(name, bucket);
    return held.count > 0 ? held.data : nullptr;
  }
  // Whether the program can write to the bucket's weights while their master keeps the old values.
  bool may_lag(size_t bucket) const { return has_master(bucket) && ctx_.config.keeps_weights(); }
  // Takes such writes into the master: of a bucket, or of one parameter.
  void reconcile(size_t bucket, Stream stream);
  void reconcile_param(size_t param, Stream stream);
  // Takes into the master what has changed in `weights`, which are about to be this rank's shard.
  void take_changes(size_t bucket, ConstBuffer weights, Stream stream) {
    take_changes(bucket, weights, 0, weights.count, stream);
  }

  // The step count of each owner, in device memory. Every rank has them all.
  Buffer steps() const { return {steps_.data(), ctx_.layout.param_count(), Dtype::kI64}; }

  const std::vector<Optimizer>& groups() const { return groups_; }
  // Throws if there is no such group.
  const Optimizer& settings_of(size_t group) const;
  void check_group(size_t group, const Optimizer& optimizer) const;
  void set_group(size_t group, const Optimizer& optimizer);
  bool has_unsent_groups() const { return groups_changed_; }
  // The copy of the groups on the device, up to date for work on `stream`.
  const Optimizer* device_groups(Stream stream);

 private:
  void take_changes(size_t bucket, ConstBuffer weights, size_t first, size_t count, Stream stream);

  EngineContext& ctx_;
  Memory steps_;
  std::vector<Optimizer> groups_;
  Memory device_groups_;
  bool groups_changed_ = false;
};

}  // namespace shardwise
