// The scheduler of reductions, at every stage.
//
// All ranks reduce the units in one order, whatever order their gradients come in. A rank takes the
// next *turn* when its schedule says so, and gives zeros for what it lacks. Shared slots are
// reserved in one order too, as far ahead as the pool allows. A gradient that comes before its unit
// has a slot waits in private memory.
#pragma once

#include "sharding/engine/reduction_order.hpp"
#include "sharding/grads/reducer.hpp"

namespace shardwise {

class ReductionQueue {
 public:
  // `noun` is what the caller calls a unit, for errors.
  ReductionQueue(Reducer& reducer, size_t units, const char* noun)
      : reducer_(reducer), noun_(noun), has_slot_(units) {}

  // Begins a pass with these turns, once the last pass has taken all its own. Collective, and it
  // blocks if the pool has to grow.
  void start(const std::vector<Turn>& turns);
  // The turns that this pass has yet to take. There are none while sync is off.
  std::span<const Turn> remaining() const {
    return std::span(turns_).subspan(reducer_.syncs() ? taken_ : turns_.size());
  }
  size_t taken() const { return taken_; }

  // These are collective.
  void take_turn();
  void take_remaining() {
    while (!remaining().empty()) take_turn();
  }
  // Reduces a unit after the last turn.
  void reduce_extra(size_t unit) { reducer_.reduce(unit, noun_); }

 private:
  void reserve_ahead();

  Reducer& reducer_;
  const char* noun_;
  std::vector<Turn> turns_;
  // The indices of the turns, in the order in which their units open.
  std::vector<size_t> openings_;
  // How many of the turns this pass has taken, and how many of the openings.
  size_t taken_ = 0;
  size_t reserved_ = 0;
  std::vector<bool> has_slot_;
};

}  // namespace shardwise
