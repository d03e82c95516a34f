// The engine's calls that read or replace its state.
#include "sharding/engine.hpp"

namespace shardwise {

void Engine::add_state(const std::string& name) {
  order().expect_no_backward("sw_engine_add_state");
  wait();
  attempt({}, [&] { state_.add(name); });
}

ShardView Engine::shard(size_t param, const std::string& name) {
  tensors_.shape(param, name);
  require(name != "step", "\"step\" has no shards: use sw_engine_get_tensor");
  has_lent_masters_ |= name == "master";
  return tensors_.shard(param, name);
}

void Engine::reconcile(Stream stream) {
  order().expect_no_backward("sw_engine_reconcile");
  expect_intact("sw_engine_reconcile");
  between_passes(stream, [&] { reconcile_all(stream); });
}

void Engine::check_transfer(const char* call, size_t param, const std::string& name,
                            ConstBuffer values, bool is_input, int root, Stream stream) {
  order().expect_no_backward(call);
  if (name == "grad" && order_.phase() != Phase::kClipped) {
    out_of_order(call, "\"grad\" is not final: call sw_engine_norm and sw_engine_clip first");
  }
  const auto check = [&] {
    const size_t bytes = tensors_.shape(param, name).bytes();
    require(root >= 0 && root < layout_.ranks(), "root ", root, " is not one of the ",
            layout_.ranks(), " ranks");
    if (mesh_.rank() != root) return;
    require(values.count == bytes, "\"", name, "\" of ", config_.params[param].title(), " has ",
            bytes, " bytes, but values has ", values.count);
    require(values.data != nullptr || bytes == 0, "values is NULL");
    if (name != "step" || !is_input) return;
    int64_t step = 0;
    mesh_.finish(stream);
    mesh_.device().copy_now(&step, values.data, sizeof step);
    require(step >= 0 && step <= static_cast<int64_t>(kMaxCount),
            "a step count must be from 0 to 2^56, but is ", step);
  };
  attempt(stream, [&] {
    mesh_.all().all_or_none(cat(call, "(parameter ", param, ", \"", name, "\", root ", root, ")"),
                            check);
  });
}

void Engine::get_tensor(size_t param, const std::string& name, Buffer values, int root,
                        Stream stream) {
  expect_intact("sw_engine_get_tensor");
  check_transfer("sw_engine_get_tensor", param, name, values, false, root, stream);
  between_passes(stream, [&] {
    if (name == "master" && !are_masters_open()) state_.reconcile_param(param, stream);
    tensors_.get(param, name, values.data, root, stream);
  });
  wait();
}

void Engine::set_tensor(size_t param, const std::string& name, ConstBuffer values, int root,
                        Stream stream) {
  constexpr const char* kCall = "sw_engine_set_tensor";
  order().expect_released(kCall);
  check_transfer(kCall, param, name, values, true, root, stream);
  between_passes(stream, [&] {
    tensors_.set(param, name, values.data, root, stream);
    note_change(stream);
  });
  wait();
}

void Engine::gather_begin(size_t unit, bool writable, Stream stream) {
  constexpr const char* kCall = "sw_engine_gather_begin";
  if (unit != FullWeights::kAllUnits) order().check_unit(unit);
  order().expect_no_backward(kCall);
  order().expect_released(kCall);
  expect_intact(kCall);
  wait();
  attempt(stream, [&] { full_weights_.emplace(context_, unit, writable); });
  between_passes(stream, [&] { full_weights_->gather(weights_, stream); });
  order_.set_in_scope(true);
  wait();
}

void Engine::gather_end(Stream stream) {
  if (!order().in_scope()) {
    out_of_order("sw_engine_gather_end", "no scope is open: call sw_engine_gather_begin first");
  }
  between_passes(stream, [&] {
    if (!full_weights_->is_writable()) return;
    full_weights_->commit(weights_, state_, stream);
    note_change(stream);
  });
  wait();
  full_weights_.reset();
  order_.set_in_scope(false);
}

void Engine::export_state(Buffer to, Stream stream) {
  order().expect("sw_engine_export", {Phase::kEmpty});
  const LocalState local(pause_to_read("sw_engine_export", stream));
  require(to.data != nullptr, "state is NULL");
  require(to.count == local.bytes(), "the local state has ", local.bytes(),
          " bytes, but state has ", to.count);
  local.write(static_cast<std::byte*>(to.data), changes_);
}

void Engine::import_state(ConstBuffer from, Stream stream) {
  const LocalState local(pause_to_replace("sw_engine_import", stream));
  const std::span bytes(static_cast<const std::byte*>(from.data), from.count);
  attempt(stream, [&] { local.check(bytes); });
  restore(config_.arrivals(), stream, [&] { local.read(bytes.data()); });
}

EngineState Engine::pause_to_read(const char* call, Stream stream) {
  order().expect_no_backward(call);
  expect_intact(call);
  return pause(stream);
}

EngineState Engine::pause_between_steps(const char* call, Stream stream) {
  order().expect(call, {Phase::kEmpty});
  return pause_to_read(call, stream);
}

EngineState Engine::pause_to_replace(const char* call, Stream stream) {
  order().expect_no_backward(call);
  order().expect_released(call);
  return pause(stream);
}

EngineState Engine::pause(Stream stream) {
  between_passes(stream, [&] {
    if (!are_masters_open()) reconcile_all(stream);
    mesh_.finish(stream);
  });
  return state();
}

void Engine::spoil(const std::vector<size_t>& params) {
  spoiled_.insert(params.begin(), params.end());
}

void Engine::restore(const std::vector<size_t>& params, Stream stream,
                     const std::function<void()>& finish) {
  between_passes(stream, [&] {
    finish();
    publish_masters(stream);
  });
  for (const size_t param : params) spoiled_.erase(param);
  end_step();
  wait();
  skips_.forgive();
}

void Engine::expect_intact(const char* call) const {
  if (spoiled_.empty()) return;
  out_of_order(call, "a load stopped midway and may have damaged ",
               config_.params[*spoiled_.begin()].title(),
               ": call sw_checkpoint_load for a whole checkpoint first");
}

}  // namespace shardwise
