// The engine's calls during forward and backward passes. Each method checks its arguments and its
// turn, and then does what the sw_engine function of the same name says in engine.h.
#pragma once

#include "sharding/engine/call_guard.hpp"
#include "sharding/engine/caller_writes.hpp"

namespace shardwise {

class PassCalls {
 public:
  PassCalls(EngineContext& context, CallGuard& guard, const GraphCapture& graphs, StepState& step,
            Schedule& schedule, Reducer& reducer, CallerWrites& writes)
      : ctx_(context),
        guard_(guard),
        graphs_(graphs),
        step_(step),
        schedule_(schedule),
        reducer_(reducer),
        writes_(writes) {}

  void* acquire(size_t unit, Pass pass, void* into, Stream stream);
  void release(size_t unit, Pass pass, Stream stream);
  // The parameter's offset, and its unit's size.
  std::pair<size_t, size_t> locate(size_t param) const;

  // With `zero`, a buffer that holds no earlier contribution is cleared.
  Reducer::Destination grad_buffer(size_t param, bool zero, Stream stream);
  void add_grad(size_t param, const void* grad, Dtype dtype, Stream stream);
  void grad_ready(size_t param, Stream stream);
  void add_grads(std::span<const Gradient> gradients, Stream stream);
  void backward_end(Stream stream);
  void drop_grad(size_t param, Stream stream);
  size_t grad_bucket(size_t param) const;
  const std::vector<size_t>& grad_order() const { return schedule_.grad_order(); }

  void set_sync(bool sync);
  void add_weight(double normalizer);
  bool next_batch(bool has_batch);
  void end_batches() { step_.discards = false; }

 private:
  void end_use(size_t unit, Pass pass, Stream stream);
  void submit(std::span<const Gradient> gradients, Stream stream);
  void expect_gradient(const char* call, size_t param) const;
  ConstBuffer checked_gradient(size_t param, const void* grad, Dtype dtype) const;
  void expect_all_gradients(const char* call);

  EngineContext& ctx_;
  CallGuard& guard_;
  const GraphCapture& graphs_;
  StepState& step_;
  Schedule& schedule_;
  Reducer& reducer_;
  CallerWrites& writes_;
};

}  // namespace shardwise
