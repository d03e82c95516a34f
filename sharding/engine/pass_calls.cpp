#include "sharding/engine/pass_calls.hpp"

namespace shardwise {
namespace {

Activity activity_of(Pass pass) {
  return pass == Pass::kForward ? Activity::kForward : Activity::kBackward;
}

}  // namespace

void* PassCalls::acquire(size_t unit, Pass pass, void* into, Stream stream) {
  constexpr const char* kCall = "sw_engine_acquire";
  CallOrder& order = guard_.order();
  order.check_unit(unit);
  order.expect_no_scope(kCall);
  order.expect_intact(kCall);
  if (pass == Pass::kBackward) order.expect_gradients(kCall);
  schedule_.check_into(unit, into);

  void* address = nullptr;
  guard_.run(CallKind::kBinding, stream, [&] {
    if (graphs_.may_have_replayed()) schedule_.free_gathered_units();
    if (pass == Pass::kBackward) {
      writes_.unseal_grads(stream);
      reducer_.note_pass();
    }
    address = schedule_.acquire(unit, pass, into, stream);
    if (order.holds(unit, pass) == 0) ctx_.profiler.begin(activity_of(pass), unit, stream);
  });
  order.note_acquire(unit, pass);
  if (pass == Pass::kBackward) order.enter(Phase::kBackward);
  return address;
}

void PassCalls::release(size_t unit, Pass pass, Stream stream) {
  CallOrder& order = guard_.order();
  order.check_unit(unit);
  if (order.holds(unit, pass) == 0) {
    out_of_order("sw_engine_release", "unit ", unit, " is not acquired for ", name_of(pass),
                 ": call sw_engine_acquire first");
  }
  std::optional<Error> fault;
  guard_.run(CallKind::kBinding, stream, [&] {
    order.note_release(unit, pass);
    if (order.holds(unit, pass) == 0) end_use(unit, pass, stream);
    fault = writes_.find_own_due(stream);
    ctx_.gather_after(stream);
    schedule_.release(unit, pass, stream);
  });
  if (fault) throw Error(*fault);
}

void PassCalls::end_use(size_t unit, Pass pass, Stream stream) {
  ctx_.profiler.end(activity_of(pass), unit, 0, stream);
  if (guard_.order().is_held(unit)) return;  // The other pass still has the same copy.
  const std::byte* gathered = schedule_.guarded_copy(unit);
  if (gathered == nullptr) return;
  for (const UnitBucket& placed : ctx_.layout.units()[unit].buckets) {
    writes_.note_read(placed.bucket, gathered + placed.offset, stream);
  }
}

std::pair<size_t, size_t> PassCalls::locate(size_t param) const {
  const Param& given = ctx_.config.checked_param(param);
  require(!ctx_.config.keeps_weights(), "stage ", ctx_.config.stage, " gathers no units");
  require(given.role != Role::kBuffer, given.title(), " is a buffer, which no unit holds");
  const Placement& place = ctx_.layout.placement(param);
  return {place.unit_offset, ctx_.layout.units()[place.unit].bytes};
}

Reducer::Destination PassCalls::grad_buffer(size_t param, bool zero, Stream stream) {
  expect_gradient("sw_engine_grad_buffer", param);
  Reducer::Destination to{};
  guard_.run(CallKind::kRecoverable, stream, [&] {
    to = step_.discards ? reducer_.discarded(param) : reducer_.destination(param, stream);
  });
  if (zero && !to.add) {
    guard_.run(CallKind::kBinding, stream, [&] {
      ctx_.device().zero(to.buffer.data, to.buffer.bytes(), stream);
      ctx_.mesh.wait_for_caller(stream);
    });
  }
  guard_.order().enter(Phase::kBackward);
  return to;
}

void PassCalls::add_grad(size_t param, const void* grad, Dtype dtype, Stream stream) {
  expect_gradient("sw_engine_add_grad", param);
  const ConstBuffer from = checked_gradient(param, grad, dtype);
  std::optional<Reducer::Destination> to;
  guard_.run(CallKind::kRecoverable, stream, [&] {
    if (!step_.discards) to = reducer_.destination(param, stream);
  });
  if (to) {
    guard_.run(CallKind::kBinding, stream, [&] {
      ctx_.kernels().convert(from, to->buffer, {.accumulate = to->add}, stream);
      ctx_.mesh.wait_for_caller(stream);
    });
  }
  guard_.order().enter(Phase::kBackward);
}

void PassCalls::grad_ready(size_t param, Stream stream) {
  expect_gradient("sw_engine_grad_ready", param);
  const Gradient ready{.param = param, .data = nullptr, .dtype = Dtype::kF32, .is_ready = true};
  submit({&ready, 1}, stream);
}

void PassCalls::add_grads(std::span<const Gradient> gradients, Stream stream) {
  constexpr const char* kCall = "sw_engine_add_grads";
  std::set<size_t> ready;
  for (const auto& [param, data, dtype, is_ready] : gradients) {
    expect_gradient(kCall, param);
    if (data != nullptr) checked_gradient(param, data, dtype);
    if (ready.contains(param)) {
      out_of_order(kCall, ctx_.config.params[param].title(),
                   " is declared ready by an earlier item");
    }
    if (is_ready) ready.insert(param);
  }
  if (!gradients.empty()) submit(gradients, stream);
}

void PassCalls::submit(std::span<const Gradient> gradients, Stream stream) {
  guard_.run(CallKind::kBinding, stream, [&] {
    writes_.unseal_grads(stream);
    reducer_.add(gradients, step_.discards, stream, [&] { schedule_.reduce_ready_units(); });
  });
  guard_.order().enter(Phase::kBackward);
}

void PassCalls::backward_end(Stream stream) {
  constexpr const char* kCall = "sw_engine_backward_end";
  CallOrder& order = guard_.order();
  order.expect_gradients(kCall);
  order.expect_released(kCall, {Pass::kBackward});
  // An empty pass may serve only to reduce the gradients of those before it.
  const bool had_batch = !step_.discards && order.phase() != Phase::kLocal;
  if (had_batch && ctx_.config.strict && !step_.has_reported_missing) expect_all_gradients(kCall);
  guard_.run(CallKind::kBinding, stream, [&] {
    writes_.unseal_grads(stream);
    ctx_.mesh.wait_for_caller(stream);
    schedule_.end_pass();
    reducer_.end_pass();
    if (reducer_.syncs()) writes_.note_new_grads();
    writes_.seal_grads(stream);
  });
  step_.end_pass(had_batch);
  order.enter(reducer_.syncs() ? Phase::kReduced : Phase::kLocal);
}

size_t PassCalls::grad_bucket(size_t param) const {
  const Param& given = ctx_.config.checked_param(param);
  require(given.role == Role::kTrained, given.title(), " takes no gradient");
  return ctx_.layout.placement(param).unit;
}

void PassCalls::drop_grad(size_t param, Stream stream) {
  const Param& given = ctx_.config.checked_param(param);
  require(given.role == Role::kTrained, given.title(), " takes no gradient");
  guard_.order().expect_training("sw_engine_drop_grad",
                                 {Phase::kEmpty, Phase::kLocal, Phase::kReduced});
  guard_.run(CallKind::kBetweenPasses, stream, [&] { reducer_.drop(param, stream); });
}

void PassCalls::set_sync(bool sync) {
  guard_.order().expect_no_backward("sw_engine_set_sync");
  reducer_.set_sync(sync);
}

void PassCalls::add_weight(double normalizer) {
  guard_.order().expect_gradients("sw_engine_add_weight");
  step_.add_normalizer(normalizer);
}

bool PassCalls::next_batch(bool has_batch) {
  constexpr const char* kCall = "sw_engine_next_batch";
  guard_.order().expect_no_backward(kCall);
  bool any = false;
  guard_.run(CallKind::kBinding, {}, [&] {
    for (const uint8_t has : ctx_.mesh.all().share(uint8_t{has_batch}, kCall)) any |= has != 0;
  });
  step_.discards = any && !has_batch;
  return any;
}

void PassCalls::expect_gradient(const char* call, size_t param) const {
  const Param& given = ctx_.config.checked_param(param);
  guard_.order().expect_gradients(call);
  require(given.role == Role::kTrained, "parameter \"", given.name, "\" takes no gradient: it is ",
          given.role == Role::kFrozen ? "frozen" : "a buffer");
  schedule_.expect_gradient(call, param);
}

ConstBuffer PassCalls::checked_gradient(size_t param, const void* grad, Dtype dtype) const {
  require(is_trainable(dtype), "a gradient must be f32, bf16 or f16, but is ", name_of(dtype));
  const ConstBuffer values{grad, ctx_.layout.placement(param).count, dtype};
  ctx_.device().check(values, "grad");
  return values;
}

// It throws only once in a pass: by now it may be too late to give the gradient, and the other
// ranks wait.
void PassCalls::expect_all_gradients(const char* call) {
  for (size_t param = 0; param < ctx_.layout.param_count(); ++param) {
    const Param& given = ctx_.config.params[param];
    if (given.role != Role::kTrained || reducer_.tracker().is_given(param)) continue;
    step_.has_reported_missing = true;
    out_of_order(call, "the engine is strict, and ", given.title(),
                 " has no gradient in this pass. To go on without it, call ", call, " again.");
  }
}

}  // namespace shardwise
