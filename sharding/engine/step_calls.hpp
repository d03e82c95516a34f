// The engine's calls from the norm to the update. Each of the first methods checks its arguments
// and its turn, and then does what the sw_engine function of the same name says in engine.h.
#pragma once

#include "sharding/engine/call_guard.hpp"
#include "sharding/engine/caller_writes.hpp"
#include "sharding/grads/norm.hpp"
#include "sharding/optim/skip_monitor.hpp"
#include "sharding/optim/updater.hpp"

namespace shardwise {

class StepCalls {
 public:
  StepCalls(EngineContext& context, CallGuard& guard, GraphCapture& graphs, StepState& step,
            Schedule& schedule, Reducer& reducer, Weights& weights, OptimizerState& optimizer,
            CallerWrites& writes)
      : ctx_(context),
        guard_(guard),
        graphs_(graphs),
        step_(step),
        schedule_(schedule),
        reducer_(reducer),
        weights_(weights),
        optimizer_(optimizer),
        writes_(writes) {}

  void find_used(uint8_t* used, Stream stream);
  void unscale(const float* scale, Stream stream);
  void edit_grads(const uint8_t* used, Stream stream);
  void step(const Clipping& clipping, Stream stream);
  void norm(double* norm, Stream stream);
  void clip(const Clipping& clipping, Stream stream);
  void update(const Clipping& clipping, Stream stream);
  void skip(Stream stream);
  void free_grads(Stream stream);
  const Optimizer& optimizer(size_t group) const;
  void set_optimizer(size_t group, const Optimizer& optimizer);
  // Blocks until all of the engine's work is done.
  void wait();
  // After `wait`. `stepped` may be null.
  StepReport report(uint8_t* stepped) const;
  // The loss scale and its history, in device memory.
  Scaler::Progress* scaler() const { return &grad_norm_.scaler()->progress; }
  SkipMonitor& skips() { return skips_; }

  // The rest is for the calls that read or replace the state, inside their CallGuard::run.

  // Makes every rank's weights follow the masters.
  // If `are_sent_known`, as after a load, weights that travel as differences become those instead.
  void publish_masters(Stream stream, bool are_sent_known);
  // The work now on `stream` changes the state, and the weights of these buckets. Collective.
  void note_change(const BucketFilter& has_changed, Stream stream);
  // Counts those changes.
  uint64_t version() const { return version_; }
  // Forgets the gradients, so that the next pass begins a new step.
  void end_step();

 private:
  // As `note_change`, for weights that are encoded already if they need to be.
  void announce_change(const BucketFilter& has_changed, Stream stream);
  // The two halves of a step: the norm, and the update. In place of an update, all ranks may get
  // the error for a wrong write. It is returned, since one that is thrown there would end the
  // engine.
  void measure(Stream stream);
  std::optional<Error> apply(const Clipping& clipping, Stream stream);
  void check_skips(Stream stream);
  void expect_fused(const char* call) const;

  EngineContext& ctx_;
  CallGuard& guard_;
  GraphCapture& graphs_;
  StepState& step_;
  Schedule& schedule_;
  Reducer& reducer_;
  Weights& weights_;
  OptimizerState& optimizer_;
  CallerWrites& writes_;
  GradNorm grad_norm_{ctx_};
  SkipMonitor skips_{ctx_, grad_norm_.skip_count()};
  Updater updater_{ctx_, reducer_.shards(), weights_, optimizer_};
  uint64_t version_ = 0;
};

}  // namespace shardwise
