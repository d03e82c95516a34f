// The engine's calls from the norm to the update.
#include "sharding/engine.hpp"

namespace shardwise {
namespace {

std::string describe(const Clipping& clipping) {
  return cat("max_norm ", clipping.max_norm, ", max_value ", clipping.max_value);
}

}  // namespace

void Engine::unscale(const float* scale, Stream stream) {
  order().expect_training("sw_engine_unscale", {Phase::kEmpty, Phase::kLocal, Phase::kReduced});
  require(!config_.scaler, "the engine has a scaler, and divides by that one's scale");
  mesh_.device().check({scale, 1, Dtype::kF32}, "scale");
  between_passes(stream, [&] { grad_norm_.use_scale(scale, stream); });
}

void Engine::step(const Clipping& clipping, Stream stream) {
  constexpr const char* kCall = "sw_engine_step";
  order().expect_training(kCall, {Phase::kReduced});
  order().expect_released(kCall);
  expect_intact(kCall);
  expect_weight(kCall);
  expect_fused(kCall);
  clipping.validate();
  check_skips(stream);
  between_passes(stream, [&] {
    measure(stream);
    apply(clipping, stream);
  });
  end_step();
  end_captured_step(stream);
}

void Engine::norm(double* norm, Stream stream) {
  order().expect_training("sw_engine_norm", {Phase::kReduced});
  expect_intact("sw_engine_norm");
  expect_weight("sw_engine_norm");
  if (norm != nullptr) mesh_.device().check({norm, 1, Dtype::kF64}, "norm");
  check_skips(stream);
  between_passes(stream, [&] {
    measure(stream);
    if (norm != nullptr) mesh_.device().copy(norm, grad_norm_.norm(), sizeof *norm, stream);
  });
  order_.enter(Phase::kMeasured);
}

void Engine::clip(const Clipping& clipping, Stream stream) {
  order().expect_training("sw_engine_clip", {Phase::kMeasured});
  expect_intact("sw_engine_clip");
  clipping.validate();
  between_passes(stream, [&] {
    mesh_.all().agree(cat("sw_engine_clip with ", describe(clipping)), stream);
    if (lends_masters()) reconcile_all(stream);
    updater_.clip(grad_norm_.compute_clip(clipping, stream), stream);
  });
  order_.enter(Phase::kClipped);
}

void Engine::update(const Clipping& clipping, Stream stream) {
  constexpr const char* kCall = "sw_engine_update";
  order().expect_training(kCall, {Phase::kMeasured, Phase::kClipped});
  expect_intact(kCall);
  order().expect_released(kCall);
  clipping.validate();
  if (order_.phase() == Phase::kClipped) {
    require(clipping.max_norm == 0 && clipping.max_value == 0,
            "sw_engine_clip has clipped the gradients already, so clipping must be NULL");
  } else {
    expect_fused(kCall);
  }
  between_passes(stream, [&] { apply(clipping, stream); });
  end_step();
  end_captured_step(stream);
}

void Engine::skip(Stream stream) {
  constexpr const char* kCall = "sw_engine_skip";
  order().expect_training(
      kCall, {Phase::kEmpty, Phase::kLocal, Phase::kReduced, Phase::kMeasured, Phase::kClipped});
  const bool may_be_written = order_.phase() == Phase::kClipped;
  if (may_be_written) order_.expect_released(kCall);
  commit(stream, [&] { mesh_.all().agree(kCall, mesh_.stream()); });
  if (may_be_written) {
    between_passes(stream, [&] {
      if (!lends_masters()) reconcile_all(stream);
      publish_masters(stream);
    });
  }
  end_step();
  end_captured_step(stream);
}

// Without weights, a rank that has no batch still counts.
void Engine::measure(Stream stream) {
  grad_norm_.take(sums_, config_.weighted ? weight_.value_or(0) : 1, reducer_.ledger().uses(),
                  stream);
  if (!is_captured()) skips_.record(stream);
  has_report_ = true;
}

void Engine::check_skips(Stream stream) {
  attempt(stream, [&] {
    if (!is_captured()) skips_.check(stream);
  });
}

bool Engine::lends_masters() const {
  const auto is_external = [](const Optimizer& o) { return o.algorithm == Algorithm::kExternal; };
  return has_lent_masters_ || std::ranges::any_of(config_.groups, is_external);
}

void Engine::reconcile_all(Stream stream) {
  for (size_t bucket = 0; bucket < layout_.buckets().size(); ++bucket) {
    state_.reconcile(bucket, stream);
  }
}

void Engine::apply(const Clipping& clipping, Stream stream) {
  std::string settings = cat("an update with ", describe(clipping));
  for (const Optimizer& group : state_.groups()) settings += cat(", ", group.describe());
  mesh_.all().agree(settings, stream);
  updater_.update(
      grad_norm_.compute_clip(clipping, stream), grad_norm_.uses(),
      {.is_clipped = order_.phase() == Phase::kClipped, .reconciles = !are_masters_open()}, stream);
  note_change(stream);
}

void Engine::publish_masters(Stream stream) {
  for (size_t bucket = 0; bucket < layout_.buckets().size(); ++bucket) {
    if (layout_.buckets()[bucket].role == Role::kBuffer) continue;
    weights_.publish(bucket, state_.master(bucket), stream);
  }
  note_change(stream);
}

void Engine::end_step() {
  grad_norm_.forget_scale();
  reducer_.forget();
  weight_.reset();
  has_real_pass_ = false;
  order_.enter(Phase::kEmpty);
}

void Engine::expect_weight(const char* call) const {
  if (!config_.weighted || weight_ || !has_real_pass_) return;
  out_of_order(call, "the engine is weighted: call sw_engine_add_weight first");
}

// Otherwise the caller's optimizer would have seen raw sums, or would not have run at all.
void Engine::expect_fused(const char* call) const {
  for (size_t group = 0; group < config_.groups.size(); ++group) {
    if (config_.groups[group].algorithm != Algorithm::kExternal) continue;
    out_of_order(call, "group ", group, " is SW_EXTERNAL: call sw_engine_norm and sw_engine_clip, ",
                 "step its shards, and then call sw_engine_update");
  }
}

}  // namespace shardwise
