// The engine behind sw_engine: it owns the parts, and has the calls of the C API in four groups.
#pragma once

#include "core/host/at_exit.hpp"
#include "sharding/engine/pass_calls.hpp"
#include "sharding/engine/read_calls.hpp"
#include "sharding/engine/state_calls.hpp"

namespace shardwise {

class Engine {
 public:
  // `config` is from agree_on_config. Collective and blocking.
  Engine(Communicator& comm, Config config, Stream stream);
  ~Engine();

  // Forward and backward passes; the norm and the update; reading and replacing the state with all
  // ranks; reading it alone.
  PassCalls& passes() { return passes_; }
  const PassCalls& passes() const { return passes_; }
  StepCalls& steps() { return steps_; }
  const StepCalls& steps() const { return steps_; }
  StateCalls& state_calls() { return state_calls_; }
  ReadCalls& reads() { return reads_; }

  // As the sw_engine functions of the same names.
  void join(Stream stream) {
    guard_.run(CallKind::kBetweenPasses, stream, [] {});
  }
  void wait();
  void announce_pass(uint64_t position) const;
  bool has_missed_pass(uint64_t position) const;
  MemoryUse memory() const;

  void set_profiling(bool on) { ctx_.profiler.set_timing(on); }
  // Waits for the engine's work, so that the profile is up to date.
  const Profiler& profile();
  DeviceKind device() const { return ctx_.device().kind(); }

 private:
  // Waits for the work that is queued, even if it has failed.
  void drain() noexcept;

  EngineContext ctx_;
  Weights weights_{ctx_};
  Reducer reducer_{ctx_};
  OptimizerState optimizer_{ctx_};
  TensorIo tensors_{ctx_, optimizer_};

  CallOrder order_{ctx_.config};
  StepState step_{ctx_.config};
  std::unique_ptr<Schedule> schedule_;
  GraphCapture graphs_{ctx_, order_, step_, *schedule_, optimizer_};
  CallGuard guard_{ctx_, order_, graphs_};
  CallerWrites writes_{ctx_, order_, graphs_, weights_, optimizer_};

  PassCalls passes_{ctx_, guard_, graphs_, step_, *schedule_, reducer_, writes_};
  StepCalls steps_{ctx_,     guard_,   graphs_,    step_,  *schedule_,
                   reducer_, weights_, optimizer_, writes_};
  StateCalls state_calls_{ctx_,     guard_,     steps_,   *schedule_,
                          weights_, optimizer_, tensors_, writes_};
  ReadCalls reads_{ctx_, guard_, reducer_, tensors_, writes_};
  // CUDA would drop the work that is queued when the program ends.
  std::optional<AtExit> at_exit_;
};

}  // namespace shardwise
