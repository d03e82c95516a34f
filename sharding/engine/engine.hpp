// The engine behind sw_engine: it owns the parts, and has the calls of the C API in three groups.
#pragma once

#include "core/host/at_exit.hpp"
#include "sharding/engine/pass_calls.hpp"
#include "sharding/engine/state_calls.hpp"
#include "sharding/io/local_state.hpp"  // TEMPORARY

namespace shardwise {

class Engine {
 public:
  // `config` is from agree_on_config. Collective and blocking.
  Engine(Communicator& comm, Config config, Stream stream);
  ~Engine();

  // Forward and backward passes; the norm and the update; reading and replacing the state.
  PassCalls& passes() { return passes_; }
  const PassCalls& passes() const { return passes_; }
  StepCalls& steps() { return steps_; }
  const StepCalls& steps() const { return steps_; }
  StateCalls& state_calls() { return state_calls_; }

  // As the sw_engine functions of the same names.
  void join(Stream stream) {
    guard_.run(CallKind::kBetweenPasses, stream, [] {});
  }
  void wait();
  MemoryUse memory() const;

  void set_profiling(bool on) { ctx_.profiler.set_timing(on); }
  // Waits for the engine's work, so that the profile is up to date.
  const Profiler& profile();
  DeviceKind device() const { return ctx_.device().kind(); }
  // TEMPORARY BEGIN: forwarders until checkpoint/ and api/state.cpp use state_calls().
#define FORWARD(from, to)                          \
  template <class... A>                            \
  decltype(auto) from(A&&... a) {                  \
    return state_calls_.to(std::forward<A>(a)...); \
  }
  FORWARD(state, state)
  FORWARD(pause_to_read, pause_to_read) FORWARD(pause_between_steps, pause_between_steps)
      FORWARD(pause_to_replace, pause_to_replace) FORWARD(spoiled, damaged)
          FORWARD(spoil, mark_damaged) FORWARD(restore, restore) FORWARD(add_state, add_state)
              FORWARD(shard, shard)
#undef FORWARD
                  void reconcile(Stream s) {
    state_calls_.reconcile(s);
  }
  void get_tensor(size_t p, const std::string& n, Buffer v, int r, Stream s) {
    state_calls_.get_tensor(p, n, v, r, s);
  }
  void set_tensor(size_t p, const std::string& n, ConstBuffer v, int r, Stream s) {
    state_calls_.set_tensor(p, n, v, r, s);
  }
  void gather_begin(size_t u, bool w, Stream s) { state_calls_.gather_begin(u, w, s); }
  void gather_end(Stream s) { state_calls_.gather_end(s); }
  size_t local_bytes() { return LocalState(state_calls_.state()).bytes(); }
  void export_state(Buffer to, Stream stream) {
    const LocalState local(state_calls_.pause_between_steps("sw_engine_export", stream));
    require(to.data != nullptr, "state is NULL");
    require(to.count == local.bytes(), "the local state has ", local.bytes(),
            " bytes, but state has ", to.count);
    local.write(static_cast<std::byte*>(to.data), steps_.version());
  }
  void import_state(ConstBuffer from, Stream stream) {
    const LocalState local(state_calls_.pause_to_replace("sw_engine_import", stream));
    const std::span bytes(static_cast<const std::byte*>(from.data), from.count);
    local.check(bytes);
    state_calls_.restore(ctx_.config.arrivals(), stream, [&] { local.read(bytes.data()); });
  }
  // TEMPORARY END

 private:
  // Waits for the work that is queued, even if it has failed.
  void drain() noexcept;

  EngineContext ctx_;
  Weights weights_{ctx_};
  Reducer reducer_{ctx_};
  OptimizerState optimizer_{ctx_};

  CallOrder order_{ctx_.config};
  StepState step_{ctx_.config};
  std::unique_ptr<Schedule> schedule_;
  GraphCapture graphs_{ctx_, order_, step_, *schedule_, optimizer_};
  CallGuard guard_{ctx_, order_, graphs_};

  PassCalls passes_{ctx_, guard_, graphs_, step_, *schedule_, reducer_};
  StepCalls steps_{ctx_, guard_, graphs_, step_, *schedule_, reducer_, weights_, optimizer_};
  StateCalls state_calls_{ctx_, guard_, steps_, *schedule_, weights_, optimizer_};
  // CUDA would drop the work that is queued when the program ends.
  std::optional<AtExit> at_exit_;
};

}  // namespace shardwise
