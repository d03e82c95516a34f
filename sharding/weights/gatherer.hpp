// Stage 3: makes units whole on the engine's stream, ahead of their use if it can.
//
// That stream follows the caller's at each release, so a space is free by the time that the next
// gather into it runs. What is gathered when does not depend on where a rank wants it. With an
// allocator there are no pools: each gather borrows the unit's memory, and each drop returns it.
#pragma once

#include "sharding/pool.hpp"
#include "sharding/weights/prefetch_predictor.hpp"
#include "sharding/weights/weights.hpp"

namespace shardwise {

class Gatherer {
 public:
  Gatherer(const EngineContext& context, Weights& weights);

  // Collective, unless the unit is in use already. `into` may be null.
  void acquire(size_t unit, Pass pass, void* into, Stream stream);
  // At each release, with the stream that has used the weights.
  void note_use(size_t unit, Stream stream);
  // After the last release.
  void retire(size_t unit);
  // Null unless the unit is in use.
  std::byte* address(size_t unit) const { return units_[unit].address; }

  void end_pass() { predictor_.cut(); }
  // The weights have changed. No unit is in use.
  void invalidate();
  // The same, but its guesses go on.
  void drop_all();

  void count_memory(MemoryUse& use) const;

 private:
  struct State {
    bool in_use = false;
    std::byte* address = nullptr;
    // Its copy in a pool or in `borrowed`, if it has one.
    std::byte* pooled = nullptr;
    Memory borrowed;
    // Follows the gather, and all use of borrowed memory.
    std::unique_ptr<Event> whole;
  };

  Pool& pool_of(size_t unit) { return s_.config.reshards[unit] ? rotating_ : kept_; }
  void gather(size_t unit, std::byte* into);
  void gather_to_pool(size_t unit);
  void drop_if_unwanted(size_t unit);
  void drop(size_t unit);

  EngineContext s_;
  Weights& weights_;
  Pool rotating_;
  Pool kept_;
  PrefetchPredictor predictor_;
  std::vector<State> units_;
  std::optional<size_t> expected_;
};

}  // namespace shardwise
