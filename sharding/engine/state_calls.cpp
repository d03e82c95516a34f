#include "sharding/engine/state_calls.hpp"

namespace shardwise {

void StateCalls::initialize(Stream stream) {
  guard_.run(CallKind::kBetweenPasses, stream, [&] {
    tensors_.initialize(stream);
    steps_.note_change([](size_t /*bucket*/) { return true; }, stream);
    end_change(stream);
  });
  steps_.wait();
}

void* StateCalls::weights(size_t param) const {
  const Param& given = ctx_.config.checked_param(param);
  const Placement& place = ctx_.layout.placement(param);
  if (given.role == Role::kBuffer) return ctx_.config.params[ctx_.config.owner(param)].data;
  if (full_weights_ && full_weights_->whole(place.bucket) != nullptr) {
    return element(full_weights_->whole(place.bucket), place.offset, given.dtype());
  }
  if (!ctx_.config.keeps_weights() && !guard_.order().is_held(place.unit)) {
    out_of_order("sw_engine_weights", given.title(), " is sharded: call ",
                 full_weights_ ? "sw_engine_gather_begin" : "sw_engine_acquire", " for unit ",
                 place.unit, " first");
  }
  return schedule_.weights(param);
}

void StateCalls::sync_buffers(Stream stream) {
  guard_.order().expect_no_backward("sw_engine_sync_buffers");
  guard_.run(CallKind::kBetweenPasses, stream, [&] { weights_.sync_buffers(stream); });
}

void StateCalls::add_state(const std::string& name) {
  guard_.order().expect_no_backward("sw_engine_add_state");
  steps_.wait();
  guard_.run(CallKind::kRecoverable, {}, [&] { ctx_.state.add(name); });
}

void StateCalls::end_change(Stream stream) {
  if (ctx_.config.keeps_weights()) ctx_.mesh.fence("the end of a change of the state", stream);
  writes_.seal(stream);
}

void StateCalls::reconcile(Stream stream) {
  guard_.order().expect_no_backward("sw_engine_reconcile");
  guard_.order().expect_intact("sw_engine_reconcile");
  guard_.run(CallKind::kBetweenPasses, stream, [&] {
    if (writes_.are_masters_open()) return writes_.open_masters(stream);
    writes_.take_all(stream);
    writes_.seal(stream);
  });
}

void StateCalls::check_transfer(const char* call, size_t param, const std::string& name,
                                ConstBuffer values, bool is_input, int root, Stream stream) {
  guard_.order().expect_no_backward(call);
  if (name == tensor::kGrad && guard_.order().phase() != Phase::kClipped) {
    out_of_order(call, "\"grad\" is not final: call sw_engine_norm and sw_engine_clip first");
  }
  const auto check = [&] {
    const size_t bytes = tensors_.shape(param, name).bytes();
    require(root >= 0 && root < ctx_.layout.ranks(), "root ", root, " is not one of the ",
            ctx_.layout.ranks(), " ranks");
    if (ctx_.mesh.rank() != root) return;
    require(values.count == bytes, "\"", name, "\" of ", ctx_.config.params[param].title(), " has ",
            bytes, " bytes, but values has ", values.count);
    require(values.data != nullptr || bytes == 0, "values is NULL");
    if (name != tensor::kStep || !is_input) return;
    int64_t step = 0;
    ctx_.mesh.synchronize(stream);
    ctx_.device().copy_now(&step, values.data, sizeof step);
    require(step >= 0 && step <= static_cast<int64_t>(kMaxCount),
            "a step count must be from 0 to 2^56, but is ", step);
  };
  guard_.run(CallKind::kRecoverable, stream, [&] {
    ctx_.mesh.all().all_or_none(
        cat(call, "(parameter ", param, ", \"", name, "\", root ", root, ")"), check);
  });
}

void StateCalls::get_tensor(size_t param, const std::string& name, Buffer values, int root,
                            Stream stream) {
  guard_.order().expect_intact("sw_engine_get_tensor");
  check_transfer("sw_engine_get_tensor", param, name, values, false, root, stream);
  if (name == tensor::kMaster || name == tensor::kWeights) {
    guard_.run(CallKind::kBetweenPasses, stream, [&] {
      if (!writes_.are_masters_open()) {
        writes_.take(ctx_.layout.placement(param).bucket, stream);
        optimizer_.reconcile_param(param, stream);
        writes_.seal(stream);
      }
      writes_.compare_for_export(param, "sw_engine_get_tensor", stream);
    });
    wait_and_check();
  }
  guard_.run(CallKind::kBetweenPasses, stream,
             [&] { tensors_.get(param, name, values.data, root, stream); });
  steps_.wait();
}

void StateCalls::set_tensor(size_t param, const std::string& name, ConstBuffer values, int root,
                            Stream stream) {
  constexpr const char* kCall = "sw_engine_set_tensor";
  guard_.order().expect_released(kCall);
  check_transfer(kCall, param, name, values, true, root, stream);
  const size_t bucket = ctx_.layout.placement(param).bucket;
  guard_.run(CallKind::kBetweenPasses, stream, [&] {
    ctx_.mesh.fence(kCall, stream);  // No rank is reading the old values.
    if (!writes_.are_masters_open()) writes_.take(bucket, stream);
    tensors_.set(param, name, values.data, root, stream);
    const bool is_weights = name == tensor::kWeights || name == tensor::kMaster;
    steps_.note_change([&](size_t each) { return is_weights && each == bucket; }, stream);
    end_change(stream);
  });
  steps_.wait();
}

void StateCalls::gather_begin(size_t unit, bool writable, Stream stream) {
  constexpr const char* kCall = "sw_engine_gather_begin";
  if (unit != FullWeights::kAllUnits) guard_.order().check_unit(unit);
  guard_.order().expect_no_backward(kCall);
  guard_.order().expect_released(kCall);
  guard_.order().expect_intact(kCall);
  steps_.wait();
  guard_.run(CallKind::kRecoverable, stream, [&] { full_weights_.emplace(ctx_, unit, writable); });
  guard_.run(CallKind::kBetweenPasses, stream, [&] {
    for (const size_t bucket : full_weights_->buckets()) {
      if (!writes_.are_masters_open()) writes_.take(bucket, stream);
    }
    guard_.order().in_scope = true;
    guard_.order().in_writable_scope = writable;
    writes_.seal(stream);
    full_weights_->gather(weights_, stream);
  });
  steps_.wait();
}

void StateCalls::gather_end(Stream stream) {
  if (!guard_.order().in_scope) {
    out_of_order("sw_engine_gather_end", "no scope is open: call sw_engine_gather_begin first");
  }
  guard_.run(CallKind::kBetweenPasses, stream, [&] {
    if (std::exchange(guard_.order().in_writable_scope, false)) {
      ctx_.mesh.fence("sw_engine_gather_end", stream);  // No rank is reading the old values.
      full_weights_->commit(weights_, optimizer_, stream);
      steps_.note_change([&](size_t bucket) { return full_weights_->buckets().contains(bucket); },
                         stream);
      end_change(stream);
    } else if (!ctx_.config.keeps_weights()) {
      for (const size_t bucket : full_weights_->buckets()) {
        writes_.note_read(bucket, full_weights_->whole(bucket), stream);
      }
      writes_.compare("sw_engine_gather_end", stream);
    }
  });
  steps_.wait();
  const std::optional<Error> fault = writes_.find_now();
  full_weights_.reset();
  guard_.order().in_scope = false;
  if (fault) throw Error(*fault);
}

void StateCalls::wait_and_check() {
  steps_.wait();
  guard_.run(CallKind::kRecoverable, {}, [&] {
    if (const std::optional<Error> fault = writes_.find_now()) throw Error(*fault);
  });
}

EngineState StateCalls::pause_to_read(const char* call, Stream stream) {
  guard_.order().expect_no_backward(call);
  guard_.order().expect_intact(call);
  return pause(stream);
}

EngineState StateCalls::pause_between_steps(const char* call, Stream stream) {
  guard_.order().expect(call, {Phase::kEmpty});
  return pause_to_read(call, stream);
}

EngineState StateCalls::pause_to_replace(const char* call, Stream stream) {
  guard_.order().expect_no_backward(call);
  guard_.order().expect_released(call);
  return pause(stream);
}

EngineState StateCalls::pause(Stream stream) {
  guard_.run(CallKind::kBetweenPasses, stream, [&] {
    if (!writes_.are_masters_open()) writes_.take_all(stream);
    writes_.seal(stream);
    ctx_.mesh.synchronize(stream);
  });
  return state();
}

void StateCalls::check_writes(const char* call, Stream stream) {
  guard_.run(CallKind::kBetweenPasses, stream,
             [&] { writes_.compare_for_export(std::nullopt, call, stream); });
  wait_and_check();
}

void StateCalls::mark_damaged(const std::vector<size_t>& params, Stream stream) {
  guard_.order().damaged.insert(params.begin(), params.end());
  guard_.run(CallKind::kBetweenPasses, stream, [&] { writes_.unseal_all(stream); });
  steps_.wait();
}

void StateCalls::restore(const std::vector<size_t>& params, Stream stream,
                         const std::function<void()>& finish) {
  guard_.run(CallKind::kBetweenPasses, stream, [&] {
    finish();
    steps_.publish_masters(stream, true);
    steps_.end_step();
    end_change(stream);
    writes_.seal_grads(stream);
  });
  for (const size_t param : params) guard_.order().damaged.erase(param);
  steps_.wait();
  steps_.skips().ignore_past_steps();
}

}  // namespace shardwise
