// This rank's shards of what the optimizers keep, and their settings.
#pragma once

#include "sharding/weights/weights.hpp"

namespace shardwise {

class OptimizerState {
 public:
  OptimizerState(const EngineContext& context, const Weights& weights);

  // It is the shard of the weights, unless has_master.
  Buffer master(size_t bucket) const;
  bool has_master(size_t bucket) const { return masters_[bucket].count > 0; }
  // Whether the program can write to the bucket's weights behind the back of their master.
  bool may_lag(size_t bucket) const { return has_master(bucket) && s_.config.keeps_weights(); }
  // Takes such writes into the master: of a bucket, or of one parameter.
  void reconcile(size_t bucket, Stream stream);
  void reconcile_param(size_t param, Stream stream);
  Buffer moment(int index, size_t bucket) const { return named_[index].shards[bucket]; }

  // The names of a parameter's tensors besides the master, and the shard that has one.
  std::vector<std::string> names(size_t param) const;
  Buffer named(const std::string& name, size_t bucket) const;
  // Collective and blocking.
  void add(const std::string& name);

  // In device memory. Every rank counts the steps of every owner.
  Buffer steps() const { return {steps_.data(), s_.layout.param_count(), Dtype::kI64}; }

  const std::vector<Optimizer>& groups() const { return groups_; }
  void check_group(size_t group, const Optimizer& optimizer) const;
  void set_group(size_t group, const Optimizer& optimizer);
  bool has_unsent_groups() const { return groups_changed_; }
  // Their copy on the device, up to date for work on `stream`.
  const Optimizer* device_groups(Stream stream);

  void count_memory(MemoryUse& use) const;

 private:
  struct Named {
    std::string name;
    Arena shards;
  };

  Source source() const { return local(s_.device(), s_.config.move_params_to_cpu); }

  EngineContext s_;
  const Weights& weights_;
  Arena masters_;
  // The two moments, then what the caller has added.
  std::vector<Named> named_;
  Memory steps_;
  std::vector<Optimizer> groups_;
  Memory device_groups_;
  bool groups_changed_ = false;
};

}  // namespace shardwise
