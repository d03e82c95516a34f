// Steps that are captured in a graph.
//
// The engine is not told of a replay. So once there is a graph, one lasting event orders it with
// the engine's other work, and nothing that the host remembers of the device is trusted between
// steps.
#include "sharding/engine.hpp"

namespace shardwise {

bool Engine::is_between_steps() const {
  return order_.phase() == Phase::kEmpty && !order_.holds_any() && !order_.in_scope();
}

bool Engine::is_captured() const {
  return graphs_ && mesh_.device().capture_of(mesh_.stream()) != 0;
}

void Engine::before_call(Stream stream) {
  const uint64_t capture = mesh_.device().capture_of(stream);
  if (is_captured()) {
    if (capture != mesh_.device().capture_of(mesh_.stream())) {
      fail(Status::kOrder, "a step is being captured, so the engine takes only calls that queue ",
           "work on a captured stream");
    }
    graphs_->is_in_step = true;
    return;
  }
  if (graphs_ && graphs_->is_in_step) {
    fail(Status::kSystem, "a capture has ended in the middle of a step. A graph must hold whole ",
         "steps, each up to its update.");
  }
  if (capture != 0) return begin_capture(stream);
  if (!graphs_) return;
  graphs_->edge->hold(mesh_.stream());
  graphs_->edge->hold(stream);
}

void Engine::after_call() {
  if (!graphs_ || is_captured()) return;
  graphs_->edge->record(mesh_.stream());
  send_settings();
}

void Engine::begin_capture(Stream stream) {
  const char* obstacle =
      !has_report_                    ? "take one step outside it first, in which the pools fill"
      : !is_between_steps()           ? "it must begin between steps, with no unit acquired"
      : config_.move_params_to_cpu    ? "an offloaded update runs on the host"
      : config_.weighted || discards_ ? "each replay would have this step's weights and batches"
      : profiler_.is_timing()         ? "turn sw_engine_profile off first"
                                      : nullptr;
  if (obstacle != nullptr) fail(Status::kOrder, "the engine cannot be captured: ", obstacle);
  if (!graphs_) {
    graphs_ = {mesh_.device().make_event(EventKind::kLasting), mesh_.device().make_stream()};
    grad_norm_.always_upload();
  }
  graphs_->edge->hold(mesh_.stream());
  gatherer_.drop_all();
  after_call();
  graphs_->edge->hold(stream);
  mesh_.follow(stream);
  graphs_->is_in_step = true;
  graphs_->has_whole_step = false;
}

void Engine::end_captured_step(Stream stream) {
  if (!is_captured()) return;
  mesh_.lead(stream);
  graphs_->edge->record(stream);
  graphs_->is_in_step = false;
  graphs_->has_whole_step = true;
}

void Engine::set_optimizer(size_t group, const Optimizer& optimizer) {
  state_.check_group(group, optimizer);
  if (graphs_) {  // A loop of replays may make no other call.
    order();
    mesh_.check();
  }
  if (is_captured() && graphs_->has_whole_step && optimizer != state_.groups()[group]) {
    fail(Status::kOrder,
         "all steps of a graph have the same settings: change them between replays");
  }
  state_.set_group(group, optimizer);
  send_settings();
}

// Never in a graph, where each replay would bring back the old learning rate.
void Engine::send_settings() {
  if (!graphs_ || !state_.has_unsent_groups()) return;
  const Stream aside{graphs_->aside.get()};
  graphs_->edge->hold(aside);
  state_.device_groups(aside);
  graphs_->edge->record(aside);
}

}  // namespace shardwise
