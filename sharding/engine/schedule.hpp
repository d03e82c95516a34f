// When units are gathered and reduced. This is all that differs between the stages' passes.
//
// Either schedule has a ReductionQueue, and says when it takes its next turn. The engine chooses
// one when it is made.
#pragma once

#include "sharding/engine/step_state.hpp"
#include "sharding/grads/reducer.hpp"
#include "sharding/weights/weights.hpp"

namespace shardwise {

class Schedule {
 public:
  virtual ~Schedule() = default;

  // These throw for an argument or a call that the stage does not allow, and change nothing.
  virtual void check_into(size_t unit, void* into) const = 0;
  virtual void expect_gradient(const char* call, size_t param) const = 0;

  // Makes a unit's whole weights ready for work on `stream`, and returns their address if they were
  // gathered. CallOrder does not count this acquire yet.
  virtual void* acquire(size_t unit, Pass pass, void* into, Stream stream) = 0;
  // CallOrder has counted this release already, and the gather stream follows `stream`.
  virtual void release(size_t /*unit*/, Pass /*pass*/, Stream /*stream*/) {}
  // The address of a parameter's whole weights. At stage 3 its unit is acquired.
  virtual void* weights(size_t param) const = 0;
  // An acquired unit's gathered weights, if the caller may only read them, or else null.
  virtual const std::byte* guarded_copy(size_t /*unit*/) const { return nullptr; }

  // Called whenever more gradients may be ready, and the engine's stream waits for them.
  virtual void reduce_ready_units() {}
  // Reduces the units that are left, unless sync is off.
  virtual void end_pass() = 0;
  // As sw_engine_grad_order.
  virtual const std::vector<size_t>& grad_order() const = 0;

  // The callers may write to their shards after a fence on `stream`, while units are gathered.
  virtual void keep_gathered_values(Stream /*stream*/) {}
  // The work now on `stream` changes the weights. No unit is acquired.
  virtual void note_new_weights(Stream stream) = 0;
  // Frees every gathered unit, but keeps the learned prefetch order. No unit is acquired.
  virtual void free_gathered_units() {}
  // A graph is about to be captured, and may use any buffer from now on.
  virtual void keep_buffers() {}
  virtual size_t gathered_bytes() const { return 0; }
};

// Stages 0 to 2, in bucket_schedule.cpp, and stage 3, in unit_schedule.cpp.
std::unique_ptr<Schedule> make_bucket_schedule(EngineContext& context, Reducer& reducer);
std::unique_ptr<Schedule> make_unit_schedule(EngineContext& context, const CallOrder& order,
                                             const StepState& step, Reducer& reducer,
                                             Weights& weights);

}  // namespace shardwise
