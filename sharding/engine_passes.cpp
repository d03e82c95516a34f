// The engine's calls during forward and backward passes.
#include "sharding/engine.hpp"

namespace shardwise {
namespace {

Activity activity_of(Pass pass) {
  return pass == Pass::kForward ? Activity::kForward : Activity::kBackward;
}

}  // namespace

void* Engine::acquire(size_t unit, Pass pass, void* into, Stream stream) {
  constexpr const char* kCall = "sw_engine_acquire";
  order().check_unit(unit);
  order().expect_no_scope(kCall);
  expect_intact(kCall);
  if (pass == Pass::kBackward) order().expect_gradients(kCall);
  const bool gathers = !config_.keeps_weights();
  if (into != nullptr) {
    require(gathers, "into must be NULL at stage ", config_.stage, ", which gathers nothing");
    mesh_.device().check({into, layout_.units()[unit].bytes / sizeof(double), Dtype::kF64}, "into");
    require(!order_.is_held(unit) || into == gatherer_.address(unit), "unit ", unit,
            " is acquired already, and its weights are not at `into`");
  }

  const bool is_first = order_.holds(unit, pass) == 0;
  commit(stream, [&] {
    // A replay may have changed the weights.
    if (graphs_ && !is_captured() && is_between_steps()) gatherer_.drop_all();
    if (gathers && is_first) {
      mesh_.all().agree(cat(kCall, "(unit ", unit, ", ", name_of(pass), ")"), mesh_.stream());
      if (pass == Pass::kBackward) reducer_.open_unit(unit);
    }
    gathers ? gatherer_.acquire(unit, pass, into, stream) : changed_->hold(stream);
    if (is_first) profiler_.begin(activity_of(pass), unit, stream);
  });
  order_.note_acquire(unit, pass);
  if (pass == Pass::kBackward) order_.enter(Phase::kBackward);
  return gathers ? gatherer_.address(unit) : nullptr;
}

void Engine::release(size_t unit, Pass pass, Stream stream) {
  order().check_unit(unit);
  if (order_.holds(unit, pass) == 0) {
    out_of_order("sw_engine_release", "unit ", unit, " is not acquired for ", name_of(pass),
                 ": call sw_engine_acquire first");
  }
  commit(stream, [&] {
    order_.note_release(unit, pass);
    const bool is_last = order_.holds(unit, pass) == 0;
    if (is_last) profiler_.end(activity_of(pass), unit, 0, stream);
    mesh_.follow(stream);
    if (config_.keeps_weights()) return;
    gatherer_.note_use(unit, stream);
    if (!order_.is_held(unit)) gatherer_.retire(unit);
    if (is_last && pass == Pass::kBackward) reducer_.close_unit(unit);
  });
}

void* Engine::weights(size_t param) const {
  config_.check_param(param);
  const Param& given = config_.params[param];
  const Placement& place = layout_.placement(param);
  if (given.role == Role::kBuffer) return config_.params[config_.owner(param)].data;
  if (config_.keeps_weights())
    return element(weights_.held(place.bucket).data, place.offset, given.dtype());
  if (full_weights_ && full_weights_->whole(place.bucket) != nullptr) {
    return element(full_weights_->whole(place.bucket), place.offset, given.dtype());
  }
  if (!order().is_held(place.unit)) {
    out_of_order("sw_engine_weights", given.title(), " is sharded: call ",
                 full_weights_ ? "sw_engine_gather_begin" : "sw_engine_acquire", " for unit ",
                 place.unit, " first");
  }
  return gatherer_.address(place.unit) + place.unit_offset;
}

std::pair<size_t, size_t> Engine::locate(size_t param) const {
  config_.check_param(param);
  require(!config_.keeps_weights(), "stage ", config_.stage, " gathers no units");
  require(config_.params[param].role != Role::kBuffer, config_.params[param].title(),
          " is a buffer, which no unit holds");
  const Placement& place = layout_.placement(param);
  return {place.unit_offset, layout_.units()[place.unit].bytes};
}

void Engine::sync_buffers(Stream stream) {
  order().expect_no_backward("sw_engine_sync_buffers");
  between_passes(stream, [&] { weights_.sync_buffers(stream); });
}

Reducer::Destination Engine::grad_buffer(size_t param, bool zero, Stream stream) {
  expect_gradient("sw_engine_grad_buffer", param);
  Reducer::Destination to{};
  attempt(stream, [&] {
    to = discards_ ? reducer_.scrap(param) : reducer_.destination(param, stream);
    if (!zero || to.add) return;
    fatally([&] { mesh_.device().zero(to.buffer.data, to.buffer.bytes(), stream); });
    mesh_.follow(stream);
  });
  order_.enter(Phase::kBackward);
  return to;
}

void Engine::add_grad(size_t param, const void* grad, Dtype dtype, Stream stream) {
  expect_gradient("sw_engine_add_grad", param);
  const ConstBuffer from = checked_gradient(param, grad, dtype);
  attempt(stream, [&] {
    if (discards_) return;
    const Reducer::Destination to = reducer_.destination(param, stream);
    fatally([&] { mesh_.kernels().convert(from, to.buffer, {1, to.add}, stream); });
    mesh_.follow(stream);
  });
  order_.enter(Phase::kBackward);
}

void Engine::grad_ready(size_t param, Stream stream) {
  constexpr const char* kCall = "sw_engine_grad_ready";
  expect_gradient(kCall, param);
  commit(stream, [&] {
    mesh_.follow(stream);
    reducer_.mark_ready(param);
  });
  order_.enter(Phase::kBackward);
}

void Engine::add_grads(std::span<const Gradient> gradients, Stream stream) {
  constexpr const char* kCall = "sw_engine_add_grads";
  std::set<size_t> ready;
  for (const auto& [param, data, dtype, is_ready] : gradients) {
    expect_gradient(kCall, param);
    if (data != nullptr) checked_gradient(param, data, dtype);
    if (ready.contains(param)) {
      out_of_order(kCall, config_.params[param].title(), " is declared ready by an earlier item");
    }
    if (is_ready) ready.insert(param);
  }
  if (gradients.empty()) return;
  commit(stream, [&] { reducer_.add(gradients, discards_, stream); });
  order_.enter(Phase::kBackward);
}

size_t Engine::grad_bucket(size_t param) const {
  config_.check_param(param);
  const Param& given = config_.params[param];
  require(given.role == Role::kTrained, given.title(), " takes no gradient");
  return layout_.placement(param).unit;
}

void Engine::backward_end(Stream stream) {
  constexpr const char* kCall = "sw_engine_backward_end";
  order().expect_gradients(kCall);
  order().expect_released(kCall, {Pass::kBackward});
  // An empty pass may serve to reduce the gradients of those before it.
  const bool is_real = !discards_ && order_.phase() != Phase::kLocal;
  if (is_real && config_.strict && !has_named_missing_) expect_all_gradients(kCall);
  commit(stream, [&] {
    mesh_.follow(stream);
    reducer_.end_pass();
    gatherer_.end_pass();
  });
  has_real_pass_ |= is_real;
  has_named_missing_ = false;
  order_.enter(reducer_.syncs() ? Phase::kReduced : Phase::kLocal);
}

const std::vector<size_t>& Engine::grad_order() const {
  require(config_.keeps_weights(), "stage 3 learns no order: it reduces units as they close");
  if (reducer_.learned_order().empty()) {
    out_of_order("sw_engine_grad_order",
                 "no pass has been reduced yet: call sw_engine_backward_end first");
  }
  return reducer_.learned_order();
}

void Engine::find_used(uint8_t* used, Stream stream) {
  order().expect_no_backward("sw_engine_find_used");
  commit(stream, [&] { grad_norm_.find_used(reducer_.ledger().uses(), used); });
}

void Engine::set_sync(bool sync) {
  order().expect_no_backward("sw_engine_set_sync");
  reducer_.set_sync(sync);
}

void Engine::add_weight(double weight) {
  order().expect_gradients("sw_engine_add_weight");
  require(config_.weighted, "the engine takes no weights: create it with `weighted` set");
  const double total = weight_.value_or(0) + weight;
  require(weight >= 0 && is_finite(total), "a weight must be finite and at least 0, but is ",
          weight);
  if (!discards_) weight_ = total;
}

bool Engine::next_batch(bool has_batch) {
  constexpr const char* kCall = "sw_engine_next_batch";
  order().expect_no_backward(kCall);
  bool any = false;
  commit({}, [&] {
    for (const uint8_t has : mesh_.all().share(uint8_t{has_batch}, kCall)) any |= has != 0;
  });
  discards_ = any && !has_batch;
  return any;
}

void Engine::expect_gradient(const char* call, size_t param) const {
  config_.check_param(param);
  order().expect_gradients(call);
  const Param& given = config_.params[param];
  require(given.role == Role::kTrained, "parameter \"", given.name, "\" takes no gradient: it is ",
          given.role == Role::kFrozen ? "frozen" : "a buffer");
  if (!config_.keeps_weights() && order_.holds(given.unit, Pass::kBackward) == 0) {
    out_of_order(call, given.title(), " is in unit ", given.unit,
                 ": call sw_engine_acquire for it, with SW_BACKWARD, first");
  }
  if (!reducer_.ledger().is_ready(param)) return;
  out_of_order(call, given.title(), " was declared ready in this pass: call ",
               config_.keeps_weights() ? "sw_engine_backward_end" : "sw_engine_release", " first");
}

ConstBuffer Engine::checked_gradient(size_t param, const void* grad, Dtype dtype) const {
  require(is_trainable(dtype), "a gradient must be f32, bf16 or f16, but is ", name_of(dtype));
  const ConstBuffer values{grad, layout_.placement(param).count, dtype};
  mesh_.device().check(values, "grad");
  return values;
}

// Only once in a pass: by now it may be too late to give the gradient, and the other ranks wait.
void Engine::expect_all_gradients(const char* call) {
  for (size_t param = 0; param < config_.params.size(); ++param) {
    if (config_.params[param].role != Role::kTrained || reducer_.ledger().is_given(param)) continue;
    has_named_missing_ = true;
    out_of_order(call, "the engine is strict, and ", config_.params[param].title(),
                 " has no gradient in this pass. To go on without it, call ", call, " again.");
  }
}

}  // namespace shardwise
