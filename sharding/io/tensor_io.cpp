#include "sharding/io/tensor_io.hpp"

namespace shardwise {

TensorIo::TensorIo(const EngineContext& context, const Weights& weights,
                   const OptimizerState& state, const Updater& updater)
    : s_(context),
      weights_(weights),
      state_(state),
      updater_(updater),
      transfer_(s_.device().allocate(transfer_bytes(s_.layout))) {}

std::vector<std::string> TensorIo::names(size_t param) const {
  if (!s_.config.params[param].has_master()) return {"weights"};
  if (s_.config.params[param].role != Role::kTrained) return {"weights", "master"};
  std::vector<std::string> names = state_.names(param);
  names.insert(names.begin(), {"weights", "master", "grad", "step"});
  return names;
}

std::vector<std::string> TensorIo::lasting_names(size_t param) const {
  std::vector<std::string> names = state_.names(param);
  names.insert(names.begin(), s_.config.params[param].has_master() ? "master" : "weights");
  return names;
}

Buffer TensorIo::shape(size_t param, const std::string& name) const {
  s_.config.check_param(param);
  const std::vector<std::string> known = names(param);
  if (std::find(known.begin(), known.end(), name) == known.end()) {
    fail(Status::kArgument, s_.config.params[param].title(), " has no tensor named \"", name,
         "\", only ", joined(known, ", "));
  }
  if (name == "step") return {nullptr, 1, Dtype::kI64};
  return {nullptr, s_.layout.placement(param).count,
          name == "weights" ? s_.config.params[param].dtype() : Dtype::kF32};
}

bool TensorIo::is_sharded(size_t param, const std::string& name) const {
  return name != "step" && s_.config.params[param].role != Role::kBuffer;
}

ShardView TensorIo::shard(size_t param, const std::string& name) const {
  const size_t owner = s_.config.owner(param);
  if (name == "step") return {state_.steps().slice(owner, 1)};
  if (!is_sharded(param, name)) {
    const Param& buffer = s_.config.params[owner];
    return {{buffer.data, buffer.count(), buffer.dtype()}, 0, s_.device().has_host_memory()};
  }
  const size_t bucket = s_.layout.placement(param).bucket;
  const Buffer whole = name == "weights"  ? weights_.shard(bucket)
                       : name == "master" ? state_.master(bucket)
                       : name == "grad"   ? updater_.gradient(bucket)
                                          : state_.named(name, bucket);
  const Fragment part = s_.fragment(param);
  return {whole.slice(part.offset, part.count), part.first,
          s_.device().has_host_memory() || (s_.config.move_params_to_cpu && name != "weights")};
}

std::vector<ShardView> TensorIo::holdings(size_t param, const std::string& name) const {
  if (!is_sharded(param, name) || (name != "weights" && name != "master")) {
    return {shard(param, name)};
  }
  const Placement& place = s_.layout.placement(param);
  std::vector<ShardView> all = {
      s_.config.keeps_weights()
          ? ShardView{weights_.held(place.bucket).slice(place.offset, place.count)}
          : shard(param, "weights")};
  if (state_.has_master(place.bucket)) all.push_back(shard(param, "master"));
  if (s_.config.write_back) {
    const Param& owner = s_.config.params[s_.config.owner(param)];
    all.push_back({{owner.data, place.count, owner.dtype()}});
  }
  return all;
}

// A copy to or from the caller's memory may block, so it is made only once the stream is idle.
void TensorIo::get(size_t param, const std::string& name, void* values, int root, Stream stream) {
  const Mesh& mesh = s_.mesh;
  if (mesh.replica_of(mesh.rank()) != mesh.replica_of(root)) return;
  const ShardView own = shard(param, name);
  const Dtype dtype = own.values.dtype;
  const auto hand_out = [&](ConstBuffer part, size_t first) {
    mesh.finish(stream);
    s_.device().copy_now(element(values, first, dtype), part.data, part.bytes());
  };
  if (mesh.rank() == root) hand_out(own.values, own.first);

  const size_t chunk = transfer_.bytes() / size_of(dtype);
  const int reader = mesh.shard_of(root);
  const std::string label = cat("the getting of ", s_.config.params[param].title());
  for (int holder = 0; is_sharded(param, name) && holder < mesh.shards().size(); ++holder) {
    const bool sends = holder == mesh.shards().rank();
    if (holder == reader) continue;
    const Fragment part = s_.layout.fragment(param, holder, mesh.shards().size());
    for (size_t done = 0; done < part.count; done += chunk) {
      const Buffer moving{transfer_.data(), std::min(chunk, part.count - done), dtype};
      if (sends) {
        s_.device().copy(moving.data, own.values.slice(done, 0).data, moving.bytes(), stream);
      }
      mesh.shards().deliver(moving, holder, reader, label, stream);
      if (mesh.rank() == root) hand_out(moving, part.first + done);
    }
  }
}

void TensorIo::set(size_t param, const std::string& name, const void* values, int root,
                   Stream stream) {
  const Buffer whole = shape(param, name);
  const std::vector<ShardView> targets = holdings(param, name);
  const std::string label = cat("the setting of ", s_.config.params[param].title());
  const size_t chunk = transfer_.bytes() / size_of(whole.dtype);
  for (size_t first = 0; first < whole.count; first += chunk) {
    const Buffer moving{transfer_.data(), std::min(chunk, whole.count - first), whole.dtype};
    if (s_.mesh.rank() == root) {
      s_.mesh.finish(stream);
      s_.device().copy_now(moving.data, element(values, first, whole.dtype), moving.bytes());
    }
    s_.mesh.all().run(broadcast_in_place(moving, s_.mesh.slice_of(root), label), stream);
    for (const ShardView& target : targets) {
      const size_t begin = std::max(first, target.first);
      const size_t end = std::min(first + moving.count, target.first + target.values.count);
      if (begin >= end) continue;
      s_.kernels().convert(moving.slice(begin - first, end - begin),
                           target.values.slice(begin - target.first, end - begin), {}, stream);
    }
  }
}

void TensorIo::initialize(Stream stream) {
  std::string has_data;
  for (const Param& param : s_.config.params) has_data += param.data != nullptr ? '1' : '0';
  has_data = s_.mesh.all().text_from(0, has_data, "sw_engine_create");
  for (size_t param = 0; param < has_data.size(); ++param) {
    if (has_data[param] == '0' || s_.config.params[param].tie) continue;
    set(param, "weights", s_.config.params[param].data, 0, stream);
  }
}

}  // namespace shardwise
