// The engine's calls that read or replace its state. Each of the first methods checks its arguments
// and its turn, and then does what the sw_engine function of the same name says in state.h.
#pragma once

#include "sharding/engine/step_calls.hpp"
#include "sharding/io/full_weights.hpp"
#include "sharding/io/tensor_io.hpp"

namespace shardwise {

class StateCalls {
 public:
  StateCalls(EngineContext& context, CallGuard& guard, StepCalls& steps, const Schedule& schedule,
             Weights& weights, OptimizerState& optimizer, TensorIo& tensors, CallerWrites& writes)
      : ctx_(context),
        guard_(guard),
        steps_(steps),
        schedule_(schedule),
        weights_(weights),
        optimizer_(optimizer),
        tensors_(tensors),
        writes_(writes) {}

  // Sets all weights to rank 0's initial values. Collective and blocking.
  void initialize(Stream stream);
  void* weights(size_t param) const;
  void sync_buffers(Stream stream);
  void add_state(const std::string& name);
  void reconcile(Stream stream);
  void get_tensor(size_t param, const std::string& name, Buffer values, int root, Stream stream);
  void set_tensor(size_t param, const std::string& name, ConstBuffer values, int root,
                  Stream stream);
  void gather_begin(size_t unit, bool writable, Stream stream);
  void gather_end(Stream stream);
  // Waits for the engine, and throws if the last comparison of writes has found a fault.
  void wait_and_check();
  // The bytes of the whole weights in an open scope.
  size_t gathered_bytes() const { return full_weights_ ? full_weights_->bytes() : 0; }

  // The rest is for checkpoints.

  // Only the state's description may be used without a pause.
  EngineState state() { return {ctx_, tensors_, optimizer_, steps_.scaler(), steps_.version()}; }
  // Each checks that it is the turn of `call`, and waits until the engine is idle.
  EngineState pause_to_read(const char* call, Stream stream);
  EngineState pause_between_steps(const char* call, Stream stream);
  EngineState pause_to_replace(const char* call, Stream stream);
  // After a pause: throws on every rank if their weights differ, or if a write has been lost.
  void check_writes(const char* call, Stream stream);
  // A parameter is damaged while it is partly replaced. The engine then neither steps nor gives out
  // weights.
  const std::set<size_t>& damaged() const { return guard_.order().damaged; }
  // Comes before any of their shards is written.
  void mark_damaged(const std::vector<size_t>& params, Stream stream);
  // Runs `finish`, after which these parameters' saved tensors are whole, forgets the gradients,
  // and brings the weights up to date. Collective and blocking.
  void restore(const std::vector<size_t>& params, Stream stream,
               const std::function<void()>& finish);

 private:
  // Throws on every rank unless all agree on a get or a set, and the root's `values` fit.
  void check_transfer(const char* call, size_t param, const std::string& name, ConstBuffer values,
                      bool is_input, int root, Stream stream);
  EngineState pause(Stream stream);
  // Seals what has been changed, after which any rank may read it.
  void end_change(Stream stream);

  EngineContext& ctx_;
  CallGuard& guard_;
  StepCalls& steps_;
  const Schedule& schedule_;
  Weights& weights_;
  OptimizerState& optimizer_;
  TensorIo& tensors_;
  CallerWrites& writes_;
  // Between gather_begin and gather_end.
  std::optional<FullWeights> full_weights_;
};

}  // namespace shardwise
