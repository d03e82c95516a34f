#include "sharding/engine/graph_capture.hpp"

namespace shardwise {

void GraphCapture::before_call(Stream stream) {
  const uint64_t capture = ctx_.device().capture_of(stream);
  if (is_capturing()) {
    if (capture != ctx_.device().capture_of(ctx_.mesh.stream())) {
      fail(Status::kOrder, "a step is being captured, so the engine takes only calls that queue ",
           "work on a captured stream");
    }
    is_in_step_ = true;
  } else if (is_in_step_) {
    fail(Status::kSystem, "a capture has ended in the middle of a step. A graph must hold whole ",
         "steps, each up to its update.");
  } else if (capture != 0) {
    begin_capture(stream);
  } else if (has_graphs()) {
    wait_for_replays();
    latest_work_->hold(stream);
  }
}

void GraphCapture::after_call() {
  if (!has_graphs() || is_capturing()) return;
  ctx_.mesh.relay(ctx_.gather_stream(), ctx_.mesh.stream());
  latest_work_->record(ctx_.mesh.stream());
  upload_settings();
}

const char* GraphCapture::obstacle() const {
  if (!step_.has_report) return "take one step outside it first, in which the pools fill";
  if (!order_.is_between_steps()) return "it must begin between steps, with no unit acquired";
  if (ctx_.config.move_params_to_cpu) return "an offloaded update runs on the host";
  if (ctx_.config.weighted || step_.discards) {
    return "each replay would have this step's weights and batches";
  }
  return ctx_.profiler.is_timing() ? "turn sw_engine_profile off first" : nullptr;
}

void GraphCapture::begin_capture(Stream stream) {
  if (const char* why = obstacle()) fail(Status::kOrder, "the engine cannot be captured: ", why);
  if (!has_graphs()) {
    upload_stream_ = ctx_.device().make_stream();
    latest_work_ = ctx_.device().make_event(EventKind::kLasting);
  }
  wait_for_replays();
  schedule_.free_gathered_units();
  schedule_.keep_buffers();
  after_call();
  latest_work_->hold(stream);
  // This draws the engine's streams into the capture.
  ctx_.mesh.for_each_stream([&](Stream own) { ctx_.mesh.relay(stream, own); });
  is_in_step_ = true;
  has_whole_step_ = false;
}

void GraphCapture::end_step(Stream stream) {
  if (!is_capturing()) return;
  ctx_.mesh.hold_caller(stream);
  latest_work_->record(stream);
  is_in_step_ = false;
  has_whole_step_ = true;
}

void GraphCapture::set_group(size_t group, const Optimizer& optimizer) {
  if (is_capturing() && has_whole_step_ && optimizer != optimizer_.groups()[group]) {
    fail(Status::kOrder,
         "all steps of a graph have the same settings: change them between replays");
  }
  optimizer_.set_group(group, optimizer);
  upload_settings();
}

// The upload is never in a graph, where each replay would bring back the old learning rate.
void GraphCapture::upload_settings() {
  if (!has_graphs() || !optimizer_.has_unsent_groups()) return;
  const Stream stream{upload_stream_.get()};
  latest_work_->hold(stream);
  optimizer_.device_groups(stream);
  latest_work_->record(stream);
}

}  // namespace shardwise
