// Collects gradients, and decides when each unit is reduced: in one order that all ranks share.
//
// With whole weights, units go in a fixed order, each as soon as it is complete. At stage 3 a unit
// goes when the caller closes it.
#pragma once

#include "sharding/grads/buffers.hpp"
#include "sharding/grads/local_sums.hpp"
#include "sharding/grads/shards.hpp"
#include "sharding/grads/tracker.hpp"

namespace shardwise {

// As sw_gradient.
struct Gradient {
  size_t param;
  const void* data;
  Dtype dtype;
  bool is_ready;
};

class Reducer {
 public:
  // Collective.
  Reducer(const EngineContext& context, GradShards& sums);

  // Without it, gradients stay on this rank.
  void set_sync(bool sync) { sync_ = sync; }
  bool syncs() const { return sync_; }

  struct Destination {
    Buffer buffer;
    // Whether it holds an earlier contribution. If not, its contents are undefined.
    bool add;
  };
  Destination destination(size_t param, Stream stream);
  Destination scrap(size_t param) { return {buffers_.scrap(param), false}; }

  // Adds gradients, unless it `discards` them, and reduces the units that they complete.
  void add(std::span<const Gradient> gradients, bool discards, Stream stream);

  // These may reduce, after the work that the engine's stream has followed.
  void mark_ready(size_t param);
  void open_unit(size_t unit);
  void close_unit(size_t unit);
  void end_pass();

  // The next pass starts a new sum, without any gradients that were not reduced.
  void forget();

  const GradTracker& ledger() const { return tracker_; }
  // The order of the parameters in the first pass that reduced. Empty until then.
  const std::vector<size_t>& learned_order() const { return learned_; }
  void count_memory(MemoryUse& use) const;

 private:
  Destination destination_in(std::byte* unit, size_t param);
  void reduce_complete_units();
  void follow_order(const std::vector<size_t>& params);
  void learn_order();
  void reserve_ahead();
  void reduce_next();
  void reduce(size_t unit);
  void sum_locally(size_t unit);
  void zero_absent(size_t unit, size_t bucket, Buffer whole);

  EngineContext s_;
  GradShards& sums_;
  GradBuffers buffers_;
  LocalSums local_sums_;
  GradTracker tracker_;
  bool sync_ = true;

  // With whole weights: the trained units, and how many of them are reduced and have had a slot.
  std::vector<size_t> order_;
  size_t reduced_ = 0;
  size_t reserved_ = 0;
  std::vector<size_t> learned_;

  // At stage 3: the units that were opened and are not reduced yet.
  std::vector<bool> owed_;
};

}  // namespace shardwise
