// The engine's calls that read or replace its state.
#include "sharding/engine.hpp"

namespace shardwise {

void Engine::add_state(const std::string& name) {
  order().expect_no_backward("sw_engine_add_state");
  wait();
  attempt({}, [&] { state_.add(name); });
}

Holding Engine::shard(size_t param, const std::string& name) const {
  tensors_.shape(param, name);
  require(name != "step", "\"step\" has no shards: use sw_engine_get_tensor");
  return tensors_.shard(param, name);
}

void Engine::check_transfer(const char* call, size_t param, const std::string& name,
                            ConstBuffer values, int root, Stream stream) {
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
  };
  attempt(stream, [&] {
    mesh_.all().all_or_none(cat(call, "(parameter ", param, ", \"", name, "\", root ", root, ")"),
                            check);
  });
}

void Engine::get_tensor(size_t param, const std::string& name, Buffer values, int root,
                        Stream stream) {
  check_transfer("sw_engine_get_tensor", param, name, values, root, stream);
  between_passes(stream, [&] { tensors_.get(param, name, values.data, root, stream); });
  wait();
}

void Engine::set_tensor(size_t param, const std::string& name, ConstBuffer values, int root,
                        Stream stream) {
  constexpr const char* kCall = "sw_engine_set_tensor";
  order().expect_released(kCall);
  check_transfer(kCall, param, name, values, root, stream);
  between_passes(stream, [&] {
    tensors_.set(param, name, values.data, root, stream);
    gatherer_.invalidate();
  });
  wait();
}

void Engine::gather_begin(size_t unit, bool writable, Stream stream) {
  constexpr const char* kCall = "sw_engine_gather_begin";
  if (unit != Scope::kAllUnits) order().check_unit(unit);
  order().expect_no_backward(kCall);
  order().expect_released(kCall);
  wait();
  attempt(stream, [&] { scope_.emplace(setting_, unit, writable); });
  between_passes(stream, [&] { scope_->gather(weights_, stream); });
  order_.set_in_scope(true);
  wait();
}

void Engine::gather_end(Stream stream) {
  if (!order().in_scope()) {
    out_of_order("sw_engine_gather_end", "no scope is open: call sw_engine_gather_begin first");
  }
  between_passes(stream, [&] {
    if (!scope_->is_writable()) return;
    scope_->commit(weights_, state_, stream);
    gatherer_.invalidate();
  });
  wait();
  scope_.reset();
  order_.set_in_scope(false);
}

void Engine::export_state(Buffer state, Stream stream) {
  order().expect("sw_engine_export", {Phase::kEmpty});
  const LocalState local = local_state();
  require(state.data != nullptr, "state is NULL");
  require(state.count == local.bytes(), "the local state has ", local.bytes(),
          " bytes, but state has ", state.count);
  between_passes(stream, [&] {
    mesh_.finish(stream);
    local.write(static_cast<std::byte*>(state.data));
  });
}

void Engine::import_state(ConstBuffer state, Stream stream) {
  constexpr const char* kCall = "sw_engine_import";
  order().expect(kCall, {Phase::kEmpty});
  order().expect_released(kCall);
  const LocalState local = local_state();
  const std::span bytes(static_cast<const std::byte*>(state.data), state.count);
  attempt(stream, [&] { local.check(bytes); });
  between_passes(stream, [&] {
    mesh_.finish(stream);
    local.read(bytes.data(), weights_, state_, stream);
    gatherer_.invalidate();
  });
  wait();
}

}  // namespace shardwise
