// Stage 3: makes units whole on the gather stream, ahead of their use if it can.
//
// That stream follows the caller's at each release, so a slot is free by the time that the next
// gather into it runs. What is gathered when does not depend on where a rank wants it. With an
// allocator there are no pools: each gather borrows the unit's memory, and returns it when the unit
// is freed. A unit that CommonWeights has in place needs neither.
#pragma once

#include "sharding/pool.hpp"
#include "sharding/weights/prefetch_predictor.hpp"
#include "sharding/weights/weights.hpp"

namespace shardwise {

class Gatherer {
 public:
  Gatherer(EngineContext& context, Weights& weights);

  // `into` may be null.
  void acquire(size_t unit, Pass pass, void* into, Stream stream);
  // At each release, with the stream that has used the weights.
  void note_use(size_t unit, Stream stream);
  // After the last release. The unit is freed, unless it is kept or predicted to come next.
  void release(size_t unit);
  // Null unless the unit is in use.
  std::byte* address(size_t unit) const { return units_[unit].address; }
  // Whether that is memory which the caller has named.
  bool is_in_callers_memory(size_t unit) const { return address(unit) != units_[unit].pooled; }

  // Nothing is prefetched across the end of a pass or a change of the weights.
  void end_pass() { predictor_.end_sequence(); }
  // Frees every gathered unit, but keeps the learned prefetch order. No unit may be in use.
  void free_gathered_units();
  // The units that are gathered keep their values, as a copy would, even if the shards change after
  // the work that is now on `stream`.
  void keep_gathered_values(Stream stream);

  size_t bytes() const;

 private:
  struct UnitState {
    bool in_use = false;
    // Where the caller has its weights, while it is in use.
    std::byte* address = nullptr;
    // Where the engine has it whole, if it has: in a pool, in `borrowed` or in place.
    std::byte* pooled = nullptr;
    Memory borrowed;
    Buffer in_place;
    // Follows the gather, and all use of borrowed memory.
    std::unique_ptr<Event> whole;
  };

  Pool& pool_of(size_t unit) { return ctx_.config.reshards[unit] ? rotating_ : kept_; }
  void gather(size_t unit, std::byte* into);
  void gather_to_pool(size_t unit);
  void free_if_unwanted(size_t unit);
  void free_unit(size_t unit);

  EngineContext& ctx_;
  Weights& weights_;
  // For the units that are resharded after use, and for the others.
  Pool rotating_;
  Pool kept_;
  PrefetchPredictor predictor_;
  std::vector<UnitState> units_;
  // The unit that has been prefetched.
  std::optional<size_t> predicted_;
};

}  // namespace shardwise
