// Stage 3: when a rank takes its next turn in the ReductionQueue, though the ranks may call
// different units, in different orders and different numbers of times.
//
// A rank takes a turn when it has released that unit. It also passes a turn up, with zeros, when it
// has evidently gone past the unit. A gradient that comes after its unit's last turn is *left
// over*. At the end of the pass the hosts tell each other which units have such gradients, reduce
// those, and change the order so that the same pass would leave nothing over.
#pragma once

#include "sharding/engine/reduction_queue.hpp"

namespace shardwise {

class UnitReductions {
 public:
  // Collective.
  UnitReductions(EngineContext& context, Reducer& reducer);

  // A unit's first acquire for the forward pass.
  void note_forward(size_t unit);
  // Its first acquire for the backward pass, and its last release. A rank that `discards` its
  // gradients takes its turns as if it had some.
  void open(size_t unit);
  void close(size_t unit, bool discards);
  // Collective, and blocking on the hosts, unless sync is off.
  void end_pass();
  // From now on no buffer is freed, since a graph may use it.
  void keep_buffers() { may_trim_ = false; }

 private:
  // What a unit has done in this pass.
  struct UnitPass {
    // Its forward calls that have had no backward call yet.
    int calls_to_come = 0;
    bool is_open = false;
    // The length of the trace when it was last opened.
    size_t opened_at = 0;
    // How often it has been closed with gradients since its last reduction.
    int closings = 0;
  };

  void advance();
  bool has_gone_past_next_turn() const;
  // Returns the most that any rank has for each value.
  std::vector<uint32_t> most_of(std::vector<uint32_t> values) const;
  void agree_on_rest();
  void adopt_trace_of(int root, size_t length);

  EngineContext& ctx_;
  Reducer& reducer_;
  ReductionOrder order_;
  ReductionQueue queue_;
  std::vector<UnitPass> units_;
  std::vector<Turn> trace_;
  // For each unit: how many turns it has had a use for in this pass.
  std::vector<uint32_t> needed_;
  // Whether the forward pass has shown which units are to come.
  bool has_seen_forward_ = false;
  // Whether the order covered every rank's last pass.
  bool was_covered_ = true;
  bool may_trim_ = true;
};

}  // namespace shardwise
