// Whole weights, outside any pass, for the caller to read or change.
#pragma once

#include "sharding/optimizer_state.hpp"

namespace shardwise {

class Scope {
 public:
  static constexpr size_t kAllUnits = SIZE_MAX;

  // Finds room, or throws on every rank. Collective and blocking.
  Scope(const Setting& setting, size_t unit, bool writable);
  bool is_writable() const { return writable_; }

  // Both are collective.
  void gather(Weights& weights, Stream stream);
  void commit(Weights& weights, const OptimizerState& state, Stream stream);

  // Null for a bucket that is not in the scope.
  void* whole(size_t bucket) const { return wholes_[bucket]; }
  void count_memory(MemoryUse& use) const { use.buffers += memory_.bytes(); }

 private:
  Setting s_;
  bool writable_;
  std::vector<bool> covers_;
  Arena memory_;
  std::vector<void*> wholes_;
};

}  // namespace shardwise
