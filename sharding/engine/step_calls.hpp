// The engine's calls from the norm to the update. Each of the first methods checks its arguments
// and its turn, and then does what the sw_engine function of the same name says in engine.h.
#pragma once

#include "sharding/engine/call_guard.hpp"
#include "sharding/grads/norm.hpp"
#include "sharding/optim/skip_monitor.hpp"
#include "sharding/optim/updater.hpp"

namespace shardwise {

class StepCalls {
 public:
  StepCalls(EngineContext& context, CallGuard& guard, GraphCapture& graphs, StepState& step,
            Schedule& schedule, Reducer& reducer, Weights& weights, OptimizerState& optimizer)
      : ctx_(context),
        guard_(guard),
        graphs_(graphs),
        step_(step),
        schedule_(schedule),
        reducer_(reducer),
        weights_(weights),
        optimizer_(optimizer) {}

  void find_used(uint8_t* used, Stream stream);
  void unscale(const float* scale, Stream stream);
  void step(const Clipping& clipping, Stream stream);
  void norm(double* norm, Stream stream);
  void clip(const Clipping& clipping, Stream stream);
  void update(const Clipping& clipping, Stream stream);
  void skip(Stream stream);
  void set_optimizer(size_t group, const Optimizer& optimizer);
  // Blocks until all of the engine's work is done.
  void wait();
  // After `wait`. `stepped` may be null.
  StepReport report(uint8_t* stepped) const;
  // The loss scale and its history, in device memory.
  Scaler::Progress* scaler() const { return &grad_norm_.scaler()->progress; }
  SkipMonitor& skips() { return skips_; }

  // The rest is for the calls that read or replace the state, inside their CallGuard::run.

  // The caller has the address of a master shard, and may write to it in any later step.
  void note_lent_master() { has_lent_masters_ = true; }
  // Whether the caller may be writing to master shards now. A master that differs from the weights
  // is then newer than they are.
  bool are_masters_open() const {
    return guard_.order().phase() == Phase::kClipped && lends_masters();
  }
  // Makes every rank's weights follow the masters.
  void publish_masters(Stream stream);
  // The work now on `stream` changes the state.
  void note_change(Stream stream);
  // Counts those changes.
  uint64_t version() const { return version_; }
  // Forgets the gradients, so that the next pass begins a new step.
  void end_step();

 private:
  // The two halves of a step: the norm, and the update.
  void measure(Stream stream);
  void apply(const Clipping& clipping, Stream stream);
  void check_skips(Stream stream);
  void expect_fused(const char* call) const;
  // Whether the caller may write to master shards between sw_engine_clip and the update.
  bool lends_masters() const;

  EngineContext& ctx_;
  CallGuard& guard_;
  GraphCapture& graphs_;
  StepState& step_;
  Schedule& schedule_;
  Reducer& reducer_;
  Weights& weights_;
  OptimizerState& optimizer_;
  GradNorm grad_norm_{ctx_};
  SkipMonitor skips_{ctx_, grad_norm_.skip_count()};
  Updater updater_{ctx_, reducer_.shards(), weights_, optimizer_};
  uint64_t version_ = 0;
  bool has_lent_masters_ = false;
};

}  // namespace shardwise
