// This rank's whole gradients, summed in fp32 over the passes and calls that do not reduce. In 16
// bits a sum would stop growing after a few hundred terms.
#pragma once

#include "sharding/context.hpp"

namespace shardwise {

class LocalSums {
 public:
  explicit LocalSums(EngineContext& context)
      : ctx_(context), sums_(ctx_.layout.units().size()), is_started_(sums_.size()) {}

  // Whether the unit has 16-bit gradients. Others add up where they are.
  bool is_needed(size_t unit) const;

  // Adds the unit's buffer of `gradients` to its sums. This and add_to work on the engine's stream.
  void add(size_t unit, std::byte* gradients);
  // Adds the sum of one of the unit's buckets, if there is one, to `whole`.
  void add_to(Buffer whole, size_t unit, size_t bucket) const;
  bool has(size_t unit) const { return is_started_[unit]; }
  // A bucket's sum in a unit that has any.
  Buffer sum_of(size_t unit, size_t bucket) const;
  void forget(size_t unit) { is_started_[unit] = false; }

  size_t bytes() const;

 private:
  EngineContext& ctx_;
  // For each unit, once it has needed them: a buffer for each trained bucket.
  std::vector<Arena> sums_;
  std::vector<bool> is_started_;
};

}  // namespace shardwise
