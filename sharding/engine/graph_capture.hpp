// Lets whole steps be captured in a CUDA graph.
//
// The engine is not told when a graph is replayed. So from the first capture on, every graph and
// every other call waits for one lasting event at its start and records it at its end, which puts
// them all in one order. Nothing that the host remembers of the device is then trusted between
// steps, and optimizer settings are uploaded outside the graphs.
#pragma once

#include "sharding/engine/schedule.hpp"
#include "sharding/engine/step_state.hpp"
#include "sharding/optim/state.hpp"

namespace shardwise {

class GraphCapture {
 public:
  GraphCapture(EngineContext& context, const CallOrder& order, const StepState& step,
               Schedule& schedule, OptimizerState& optimizer)
      : ctx_(context), order_(order), step_(step), schedule_(schedule), optimizer_(optimizer) {}

  // Whether a step has ever been captured, and so may be replayed at any time.
  bool has_graphs() const { return latest_work_ != nullptr; }
  bool is_capturing() const {
    return has_graphs() && ctx_.device().capture_of(ctx_.mesh.stream()) != 0;
  }
  // Whether a replay may have changed the weights since the engine's last call.
  bool may_have_replayed() const {
    return has_graphs() && !is_capturing() && order_.is_between_steps();
  }

  // These enclose each engine call. The first notices when the caller's stream is being captured.
  void before_call(Stream stream);
  void after_call();
  // After the last call of a step.
  void end_step(Stream stream);
  // Makes the engine's streams wait for the replays so far.
  void wait_for_replays() const {
    if (has_graphs()) ctx_.mesh.for_each_stream([&](Stream own) { latest_work_->hold(own); });
  }

  // Changes a group's settings, for later replays too.
  void set_group(size_t group, const Optimizer& optimizer);

 private:
  void begin_capture(Stream stream);
  // Why a capture cannot begin now, or null.
  const char* obstacle() const;
  void upload_settings();

  EngineContext& ctx_;
  const CallOrder& order_;
  const StepState& step_;
  Schedule& schedule_;
  OptimizerState& optimizer_;
  // Follows all of the engine's work, in graphs or not. Null until the first capture.
  std::unique_ptr<Event> latest_work_;
  // Is never captured.
  Owner upload_stream_;
  // Of the latest capture: whether it is in the middle of a step, and whether it has ended one.
  bool is_in_step_ = false;
  bool has_whole_step_ = false;
};

}  // namespace shardwise
