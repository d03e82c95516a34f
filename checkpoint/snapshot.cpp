#include "checkpoint/snapshot.hpp"

#include <set>

namespace shardwise::checkpoint {
namespace {

// In the order of the elements. Rank 0 has all of a buffer.
std::vector<Piece> pieces_of(const EngineContext& s, size_t param) {
  const Placement& place = s.layout.placement(param);
  if (place.count == 0) return {};
  if (s.config.params[param].role == Role::kBuffer) return {{0, place.count}};
  const size_t length = s.layout.buckets()[place.bucket].count / s.layout.ranks();
  std::vector<Piece> pieces;
  for (auto slice = static_cast<int>(place.offset / length);
       slice * length < place.offset + place.count; ++slice) {
    pieces.push_back({static_cast<size_t>(s.mesh.rank_of(slice)),
                      s.layout.fragment(param, slice, s.layout.ranks()).count});
  }
  return pieces;
}

}  // namespace

Snapshot::Snapshot(const EngineState& engine, const std::vector<Blob>& blobs,
                   const std::vector<Param>& buffers)
    : device_(engine.context.device()) {
  const EngineContext& s = engine.context;
  for (size_t param = 0; param < s.layout.param_count(); ++param) {
    if (!s.config.params[param].tie) add_tensors(engine, param);
  }
  std::set<std::string> keys;
  for (const Blob& blob : blobs) {
    const std::string key = blob_key(blob.name, blob.per_rank);
    require(keys.insert(key).second, "two blobs are named \"", blob.name, "\"");
    if (blob.per_rank || s.mesh.rank() == 0)
      add(key, element_type(Dtype::kU8), {{blob.bytes.data(), blob.bytes.size()}, true});
  }
  if (s.mesh.rank() != 0) return;
  describe(engine);
  add_buffers(s.config, buffers);
}

void Snapshot::add(std::string key, const ElementType& type, Part part) {
  const ElementType& stored = type_in_shard(type);
  const auto count = static_cast<int64_t>(part.values.bytes() / (stored.bits / 8));
  entries_.push_back({std::move(key), &stored, {count}});
  parts_.push_back(part);
}

void Snapshot::add_buffers(const Config& config, const std::vector<Param>& buffers) {
  std::set<std::string_view> names;
  for (const Param& param : config.params) names.insert(param.name);
  for (const Param& buffer : buffers) {
    const ConstBuffer values{buffer.data, buffer.count(), buffer.dtype()};
    require(names.insert(buffer.name).second, "two parameters or buffers are named \"", buffer.name,
            "\"");
    require(values.data != nullptr || values.count == 0, "the data of buffer \"", buffer.name,
            "\" is NULL");
    StoredParam& stored = manifest_.params.emplace_back(
        StoredParam{buffer.name, buffer.type, buffer.shape, Role::kBuffer});
    if (values.count == 0) continue;
    stored.pieces = {{0, values.count}};
    add(tensor_key(kWeights, buffer.name), *buffer.type, {values, true});
  }
}

void Snapshot::add_tensors(const EngineState& engine, size_t param) {
  const EngineContext& s = engine.context;
  const Param& given = s.config.params[param];
  Fragment own = s.layout.fragment(param, s.mesh.all().rank(), s.layout.ranks());
  if (given.role == Role::kBuffer) own = {param, 0, s.mesh.rank() == 0 ? given.count() : 0, 0};
  if (own.count == 0) return;
  for (const std::string& name : engine.tensors.lasting_names(param)) {
    const ShardView shard = engine.tensors.shard(param, name);
    add(tensor_key(name == "master" ? kWeights : name, given.name),
        name == "weights" ? *given.type : element_type(Dtype::kF32),
        {shard.values.slice(own.first - shard.first, own.count), shard.is_on_host});
  }
}

void Snapshot::describe(const EngineState& engine) {
  const EngineContext& s = engine.context;
  std::vector<int64_t> steps(s.layout.param_count());
  device_.copy_now(steps.data(), engine.optimizer.steps().data, engine.optimizer.steps().bytes());
  for (size_t i = 0; i < steps.size(); ++i) {
    const Param& p = s.config.params[i];
    const ElementType* type = p.is_frozen_with_master ? &element_type(Dtype::kF32) : p.type;
    manifest_.params.push_back({p.name, type, p.shape, p.role, p.tie, p.group, steps[i],
                                engine.optimizer.names(i), pieces_of(s, i)});
  }
  manifest_.groups = engine.optimizer.groups();
  if (!s.config.scaler) return;
  device_.copy_now(&manifest_.scaler.emplace(), engine.scaler, sizeof(Scaler::Progress));
}

void Snapshot::detach() {
  const std::shared_ptr<Device> host = open_device({.threads = 1});
  std::vector<Buffer> shapes(parts_.size());
  for (size_t i = 0; i < parts_.size(); ++i) shapes[i].count = parts_[i].values.bytes();
  copies_ = Arena(local(*host), shapes);
  for (size_t i = 0; i < parts_.size(); ++i) {
    Part& part = parts_[i];
    (part.is_on_host ? *host : device_)
        .copy_now(copies_[i].data, part.values.data, part.values.bytes());
    part = {copies_[i], true};
  }
}

FileChecksum Snapshot::write(File file) const {
  std::vector<std::byte> staged;
  return write_tensors(std::move(file), entries_, {{"format", "pt"}}, true,
                       [&](size_t index, uint64_t offset, size_t bytes) -> const std::byte* {
                         const std::byte* from =
                             element(parts_[index].values.data, offset, Dtype::kU8);
                         if (parts_[index].is_on_host) return from;
                         staged.resize(std::max(staged.size(), bytes));
                         device_.copy_now(staged.data(), from, bytes);
                         return staged.data();
                       });
}

}  // namespace shardwise::checkpoint
