// Whole weights, outside any pass, for the caller to read or change.
#pragma once

#include "sharding/optim/state.hpp"

namespace shardwise {

class FullWeights {
 public:
  static constexpr size_t kAllUnits = SIZE_MAX;

  // Finds room, or throws on every rank. Collective and blocking.
  FullWeights(const EngineContext& context, size_t unit, bool writable);
  bool is_writable() const { return writable_; }

  // Both are collective.
  void gather(Weights& weights, Stream stream);
  void commit(Weights& weights, const OptimizerState& state, Stream stream);

  // Null for a bucket that is not in the scope.
  void* whole(size_t bucket) const { return wholes_[bucket]; }
  void count_memory(MemoryUse& use) const { use.buffers += memory_.bytes(); }

 private:
  EngineContext s_;
  bool writable_;
  std::vector<bool> covers_;
  Arena memory_;
  std::vector<void*> wholes_;
};

}  // namespace shardwise
