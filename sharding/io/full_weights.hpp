// Whole weights, outside any pass, for the caller to read or change.
#pragma once

#include <set>

#include "sharding/optim/state.hpp"
#include "sharding/weights/weights.hpp"

namespace shardwise {

class FullWeights {
 public:
  static constexpr size_t kAllUnits = SIZE_MAX;

  // Finds room, or throws on every rank. Collective and blocking.
  FullWeights(EngineContext& context, size_t unit, bool writable);
  // Those in the scope, in order.
  const std::set<size_t>& buckets() const { return buckets_; }

  // Both are collective. `commit` makes rank 0's values the weights, and updates their masters.
  void gather(Weights& weights, Stream stream);
  void commit(Weights& weights, OptimizerState& state, Stream stream);

  // Null for a bucket that is not in the scope.
  void* whole(size_t bucket) const;
  size_t bytes() const { return memory_.bytes(); }

 private:
  EngineContext& ctx_;
  std::set<size_t> buckets_;
  Arena memory_;
};

}  // namespace shardwise
