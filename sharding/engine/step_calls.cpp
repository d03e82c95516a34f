#include "sharding/engine/step_calls.hpp"

namespace shardwise {
namespace {

std::string describe(const Clipping& clipping) {
  return cat("max_norm ", clipping.max_norm, ", max_value ", clipping.max_value);
}

}  // namespace

void StepCalls::find_used(uint8_t* used, Stream stream) {
  guard_.order().expect_no_backward("sw_engine_find_used");
  guard_.run(CallKind::kBinding, stream,
             [&] { grad_norm_.find_used(reducer_.tracker().uses(), used); });
}

void StepCalls::unscale(const float* scale, Stream stream) {
  guard_.order().expect_training("sw_engine_unscale",
                                 {Phase::kEmpty, Phase::kLocal, Phase::kReduced});
  require(!ctx_.config.scaler, "the engine has a scaler, and divides by that one's scale");
  ctx_.device().check({scale, 1, Dtype::kF32}, "scale");
  guard_.run(CallKind::kBetweenPasses, stream, [&] { grad_norm_.use_scale(scale, stream); });
}

void StepCalls::edit_grads(const uint8_t* used, Stream stream) {
  constexpr const char* kCall = "sw_engine_edit_grads";
  CallOrder& order = guard_.order();
  order.expect_training(kCall, {Phase::kEmpty, Phase::kLocal, Phase::kReduced, Phase::kMeasured});
  reducer_.shards().expect_not_freed(kCall);
  const bool is_measured = order.phase() == Phase::kMeasured;
  if (is_measured && ctx_.config.scaler) {
    out_of_order(kCall, "the norm has moved the loss scale on: call it before sw_engine_norm");
  }
  if (ctx_.config.weighted && !reducer_.shards().has_begun()) {
    out_of_order(kCall, "the engine is weighted, and the last step's weight has gone with it");
  }
  guard_.run(CallKind::kBetweenPasses, stream, [&] {
    writes_.unseal_grads(stream);
    ctx_.mesh.fence(kCall, stream);
    reducer_.shards().begin_edit();
    if (used != nullptr) reducer_.set_used(used);
    if (is_measured) grad_norm_.take_back(stream);
  });
  if (order.phase() != Phase::kLocal) order.enter(Phase::kReduced);
}

void StepCalls::step(const Clipping& clipping, Stream stream) {
  constexpr const char* kCall = "sw_engine_step";
  const CallOrder& order = guard_.order();
  order.expect_training(kCall, {Phase::kReduced});
  order.expect_released(kCall);
  order.expect_intact(kCall);
  step_.expect_normalizer(kCall);
  expect_fused(kCall);
  clipping.validate();
  check_skips(stream);
  std::optional<Error> refusal;
  guard_.run(CallKind::kBetweenPasses, stream, [&] {
    measure(stream);
    refusal = apply(clipping, stream);
  });
  if (refusal) throw Error(*refusal);
  graphs_.end_step(stream);
}

void StepCalls::norm(double* norm, Stream stream) {
  constexpr const char* kCall = "sw_engine_norm";
  const CallOrder& order = guard_.order();
  order.expect_training(kCall, {Phase::kReduced});
  order.expect_intact(kCall);
  step_.expect_normalizer(kCall);
  if (norm != nullptr) ctx_.device().check({norm, 1, Dtype::kF64}, "norm");
  check_skips(stream);
  guard_.run(CallKind::kBetweenPasses, stream, [&] {
    measure(stream);
    writes_.seal_grads(stream);
    if (norm != nullptr) ctx_.device().copy(norm, grad_norm_.norm(), sizeof *norm, stream);
  });
}

void StepCalls::clip(const Clipping& clipping, Stream stream) {
  CallOrder& order = guard_.order();
  order.expect_training("sw_engine_clip", {Phase::kMeasured});
  order.expect_intact("sw_engine_clip");
  clipping.validate();
  guard_.run(CallKind::kBetweenPasses, stream, [&] {
    writes_.unseal_grads(stream);
    schedule_.keep_gathered_values(stream);
    ctx_.mesh.fence(cat("sw_engine_clip with ", describe(clipping)), stream);
    if (writes_.lends_masters()) writes_.open_masters(stream);
    updater_.clip(grad_norm_.compute_clip(clipping, stream), stream);
  });
  order.enter(Phase::kClipped);
}

void StepCalls::update(const Clipping& clipping, Stream stream) {
  constexpr const char* kCall = "sw_engine_update";
  const CallOrder& order = guard_.order();
  order.expect_training(kCall, {Phase::kMeasured, Phase::kClipped});
  order.expect_intact(kCall);
  order.expect_released(kCall);
  clipping.validate();
  if (order.phase() == Phase::kClipped) {
    require(clipping.max_norm == 0 && clipping.max_value == 0,
            "sw_engine_clip has clipped the gradients already, so clipping must be NULL");
  } else {
    expect_fused(kCall);
  }
  std::optional<Error> refusal;
  guard_.run(CallKind::kBetweenPasses, stream, [&] { refusal = apply(clipping, stream); });
  if (refusal) throw Error(*refusal);
  graphs_.end_step(stream);
}

void StepCalls::skip(Stream stream) {
  constexpr const char* kCall = "sw_engine_skip";
  const CallOrder& order = guard_.order();
  order.expect_training(
      kCall, {Phase::kEmpty, Phase::kLocal, Phase::kReduced, Phase::kMeasured, Phase::kClipped});
  const bool may_be_written = order.phase() == Phase::kClipped;
  if (may_be_written) order.expect_released(kCall);
  guard_.run(CallKind::kBinding, stream, [&] {
    ctx_.mesh.all().agree(kCall, ctx_.mesh.stream());
    if (!may_be_written) writes_.seal_grads(stream);
  });
  if (may_be_written) {
    guard_.run(CallKind::kBetweenPasses, stream, [&] {
      writes_.compare_for_step(kCall, stream);  // The next update reports what this finds.
      if (!writes_.are_masters_open()) writes_.take_all(stream);
      publish_masters(stream, false);
      end_step();
      writes_.seal(stream);
      writes_.seal_grads(stream);
    });
  } else {
    end_step();
  }
  graphs_.end_step(stream);
}

// A graph's replays make new sums unseen. On a GPU nothing is queued, so no capture begins here.
void StepCalls::free_grads(Stream stream) {
  if (guard_.order().phase() != Phase::kEmpty || graphs_.has_graphs()) return;
  ctx_.device().check(stream);
  if (ctx_.device().has_host_memory()) {
    guard_.run(CallKind::kBinding, stream, [&] {
      writes_.note_freed_grads(stream);
      ctx_.mesh.wait_for_caller(stream);
    });
  }
  reducer_.shards().free();
}

const Optimizer& StepCalls::optimizer(size_t group) const { return optimizer_.settings_of(group); }

void StepCalls::set_optimizer(size_t group, const Optimizer& optimizer) {
  optimizer_.check_group(group, optimizer);
  if (graphs_.has_graphs()) {  // A loop of replays may make no other call that reports a failure.
    guard_.order();
    ctx_.mesh.check();
  }
  graphs_.set_group(group, optimizer);
}

void StepCalls::wait() {
  guard_.run(CallKind::kRecoverable, {}, [&] { ctx_.mesh.synchronize(); });
  skips_.log_all();
}

StepReport StepCalls::report(uint8_t* stepped) const {
  if (!step_.has_report) fail(Status::kOrder, "there is no report before the first sw_engine_step");
  return grad_norm_.report(stepped);
}

void StepCalls::measure(Stream stream) {
  if (graphs_.has_graphs()) grad_norm_.forget_uploads();
  grad_norm_.measure(reducer_.shards(), step_.normalizer(), reducer_.tracker().uses(), stream);
  if (!graphs_.is_capturing()) skips_.record(stream);
  step_.has_report = true;
  guard_.order().enter(Phase::kMeasured);
}

std::optional<Error> StepCalls::apply(const Clipping& clipping, Stream stream) {
  std::string settings = cat("an update with ", describe(clipping));
  for (const Optimizer& group : optimizer_.groups()) settings += cat(", ", group.describe());
  writes_.compare_for_step(settings, stream);
  if (std::optional<Error> fault = writes_.find_due(stream)) return fault;
  const Updater::Mode mode{.is_clipped = guard_.order().phase() == Phase::kClipped,
                           .reconciles = !writes_.are_masters_open()};
  updater_.update(grad_norm_.compute_clip(clipping, stream), grad_norm_.uses(), mode, stream);
  announce_change(
      [&](size_t bucket) { return ctx_.layout.buckets()[bucket].role == Role::kTrained; }, stream);
  end_step();
  if (!graphs_.has_graphs()) reducer_.buffers().return_to_allocator();
  writes_.seal(stream);
  writes_.seal_grads(stream);
  return std::nullopt;
}

void StepCalls::check_skips(Stream stream) {
  guard_.run(CallKind::kRecoverable, stream, [&] {
    if (!graphs_.is_capturing()) skips_.check(stream);
  });
}

// Without this check the caller's optimizer would see raw sums, or would not run at all.
void StepCalls::expect_fused(const char* call) const {
  for (size_t group = 0; group < ctx_.config.groups.size(); ++group) {
    if (ctx_.config.groups[group].algorithm != Algorithm::kExternal) continue;
    out_of_order(call, "group ", group, " is SW_EXTERNAL: call sw_engine_norm and sw_engine_clip, ",
                 "step its shards, and then call sw_engine_update");
  }
}

void StepCalls::publish_masters(Stream stream, bool are_sent_known) {
  for (size_t bucket = 0; bucket < ctx_.bucket_count(); ++bucket) {
    if (ctx_.layout.buckets()[bucket].role == Role::kBuffer) continue;
    const Buffer sent = are_sent_known ? weights_.sent(bucket) : Buffer{};
    weights_.publish(bucket, sent.count > 0 ? sent : optimizer_.master(bucket), stream);
  }
  note_change([](size_t /*bucket*/) { return true; }, stream);
}

void StepCalls::note_change(const BucketFilter& has_changed, Stream stream) {
  for (size_t bucket = 0; bucket < ctx_.bucket_count(); ++bucket) {
    if (!ctx_.config.keeps_weights() && has_changed(bucket))
      weights_.encode(bucket, nullptr, stream);
  }
  announce_change(has_changed, stream);
}

// Up to stage 2 an update needs no fence after it: a rank has the new weights only once their
// owners have stepped.
void StepCalls::announce_change(const BucketFilter& has_changed, Stream stream) {
  ++version_;
  weights_.finish_publishing(stream);
  if (!ctx_.config.keeps_weights()) writes_.announce(has_changed, stream);
  schedule_.note_new_weights(stream);
}

void StepCalls::end_step() {
  grad_norm_.forget_scale();
  reducer_.end_step();
  step_.end_step();
  writes_.end_step();
  guard_.order().enter(Phase::kEmpty);
}

}  // namespace shardwise
