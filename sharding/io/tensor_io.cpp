#include "sharding/io/tensor_io.hpp"

#include "kernels/host/loops.hpp"
#include "sharding/io/host_copies.hpp"

namespace shardwise {
namespace {

using Storage = StateSpec::Storage;

bool is_sharded(const StateSpec& spec) {
  return spec.storage != Storage::kScalar && spec.storage != Storage::kCallers;
}

}  // namespace

TensorIo::TensorIo(EngineContext& context, const OptimizerState& optimizer)
    : ctx_(context),
      optimizer_(optimizer),
      transfer_(ctx_.device().allocate(transfer_bytes(ctx_.layout))) {}

StateSpec TensorIo::spec(size_t param, const std::string& name) const {
  const Param& given = ctx_.config.checked_param(param);
  std::vector<std::string> others;
  for (const StateSpec& each : ctx_.state.table().specs_of(param)) {
    if (!each.is_public()) continue;
    if (each.name == name) return each;
    others.push_back(each.name);
  }
  fail(Status::kArgument, given.title(), " has no tensor named \"", name, "\", only ",
       joined(others, ", "));
}

std::vector<StateSpec> TensorIo::saved(size_t param) const {
  std::vector<StateSpec> specs = ctx_.state.table().specs_of(param);
  std::erase_if(specs, [](const StateSpec& each) { return !each.is_saved; });
  return specs;
}

Buffer TensorIo::shape(size_t param, const std::string& name) const {
  const StateSpec found = spec(param, name);
  const bool is_scalar = found.storage == Storage::kScalar;
  return {nullptr, is_scalar ? 1 : ctx_.layout.placement(param).count, found.shown_dtype()};
}

ShardView TensorIo::shard(size_t param, const std::string& name) const {
  const StateSpec found = spec(param, name);
  const size_t owner = ctx_.config.owner(param);
  const bool is_on_host = ctx_.device().has_host_memory() || found.place == StateSpec::Place::kHost;
  if (found.storage == Storage::kScalar)
    return {EncodedBuffer::plain(optimizer_.steps().slice(owner, 1))};
  if (found.storage == Storage::kCallers) {
    const Param& buffer = ctx_.config.params[owner];
    return {{buffer.data, buffer.count(), {buffer.dtype()}}, 0, is_on_host};
  }
  return shard_in(name, param, is_on_host);
}

ShardView TensorIo::shard_in(std::string_view column, size_t param, bool is_pinned) const {
  return {part_in(column, param, ctx_.mesh.shards().rank()), ctx_.fragment(param).first,
          is_pinned || ctx_.device().has_host_memory()};
}

EncodedBuffer TensorIo::part_in(std::string_view column, size_t param, int owner) const {
  const size_t bucket = ctx_.layout.placement(param).bucket;
  const int owners = ctx_.mesh.shards().size();
  const bool is_master = column == tensor::kMaster;
  if (is_master && !optimizer_.has_master(bucket)) column = tensor::kWeights;
  Buffer flat = ctx_.state.held(column, bucket);
  if (column == tensor::kWeights && ctx_.config.keeps_weights())
    flat = part_of(flat, owner, owners);

  EncodedBuffer values = EncodedBuffer::plain(flat);
  if (is_master && optimizer_.records(tensor::kCorrection, bucket) != nullptr) {
    values = {optimizer_.records(tensor::kCorrection, bucket), flat.count,
              Encoding::of(Codec::kCorrection), flat};
  }
  for (const StateSpec& each : ctx_.state.table().specs_of(param)) {
    if (each.name == column && each.encoding.codec != Codec::kNone) values.encoding = each.encoding;
  }
  const Fragment part = ctx_.layout.fragment(param, owner, owners);
  return values.slice(part.offset, part.count);
}

Buffer TensorIo::written_weights(size_t param) const {
  const Placement& place = ctx_.layout.placement(param);
  const Param& owner = ctx_.config.params[ctx_.config.owner(param)];
  if (ctx_.config.write_back) return {owner.data, place.count, owner.dtype()};
  return ctx_.state.held(tensor::kWeights, place.bucket).slice(place.offset, place.count);
}

// The owners of a master learn of a write to the weights only in the next update.
void TensorIo::read(size_t param, const std::string& name, void* values, Stream stream) {
  const StateSpec found = spec(param, name);
  const bool is_plain = found.encoding.dtype == found.shown_dtype();
  const bool is_weights =
      name == tensor::kWeights || (found.storage == Storage::kInWeights && is_plain);
  if (!is_sharded(found) || (is_weights && ctx_.config.keeps_weights())) {
    const Buffer whole =
        is_sharded(found) ? written_weights(param) : shard(param, name).values.stored();
    return ctx_.device().copy_now(values, whole.data, whole.bytes());
  }
  const bool is_master = name == tensor::kMaster;
  if (is_master && has_sent_weights(param)) return read_master_ahead(param, values);
  read_shards(name, param, found.shown_dtype(), values);
  if (!is_master || !ctx_.config.keeps_weights()) return;
  const Buffer weights = written_weights(param);
  change_in_chunks(values, weights.count, stream, [&](Buffer master, size_t first) {
    ctx_.kernels().reconcile(weights.slice(first, master.count), master, stream);
  });
}

// An owner that takes a write changes its master and then the sent weights, so they are read in the
// other order.
void TensorIo::read_master_ahead(size_t param, void* values) const {
  const Buffer written = written_weights(param);
  std::vector<std::byte> weights(written.bytes());
  std::vector<std::byte> sent(written.bytes());
  std::vector<float> master(written.count);
  ctx_.device().copy_now(weights.data(), written.data, written.bytes());
  read_shards(tensor::kSentWeights, param, written.dtype, sent.data());
  read_shards(tensor::kMaster, param, Dtype::kF32, master.data());
  host::take_writes({.weights = {weights.data(), written.count, written.dtype},
                     .known = {sent.data(), written.count, written.dtype},
                     .master = {master.data(), written.count, Dtype::kF32}});
  ctx_.device().copy_now(values, master.data(), master.size() * sizeof(float));
}

void TensorIo::read_shards(std::string_view column, size_t param, Dtype dtype, void* values) const {
  const int owners = ctx_.mesh.shards().size();
  for (int owner = 0; owner < owners; ++owner) {
    const Fragment part = ctx_.layout.fragment(param, owner, owners);
    if (part.count == 0) continue;
    const EncodedBuffer from = part_in(column, param, owner);
    void* into = element(values, part.first, dtype);
    const auto read = [&](ConstBuffer bytes, void* to) { ctx_.peers.read(owner, bytes, to); };
    if (from.encoding == Encoding{dtype}) {
      read(from.stored(), into);
      continue;
    }
    std::vector<std::byte> decoded(part.count * size_of(dtype));
    read_decoded(from, {decoded.data(), part.count, dtype}, read);
    ctx_.device().copy_now(into, decoded.data(), decoded.size());
  }
}

void TensorIo::add_up(const std::vector<Buffer>& parts, Buffer values, Stream stream) {
  change_in_chunks(
      values.data, values.count / sizeof(float), stream, [&](Buffer sum, size_t first) {
        ctx_.device().zero(sum.data, sum.bytes(), stream);
        for (const Buffer& part : parts) {
          ctx_.kernels().convert(part.slice(first, sum.count), sum, {.accumulate = true}, stream);
        }
      });
}

void TensorIo::change_in_chunks(void* values, size_t count, Stream stream,
                                const std::function<void(Buffer, size_t)>& change) {
  const size_t most = transfer_.bytes() / sizeof(float);
  for (size_t first = 0; first < count; first += most) {
    const Buffer chunk{transfer_.data(), std::min(most, count - first), Dtype::kF32};
    void* callers = element(values, first, Dtype::kF32);
    ctx_.device().copy_now(chunk.data, callers, chunk.bytes());
    change(chunk, first);
    ctx_.mesh.synchronize(stream);
    ctx_.device().copy_now(callers, chunk.data, chunk.bytes());
  }
}

std::vector<ShardView> TensorIo::copies(size_t param, const std::string& name) const {
  if (!is_sharded(spec(param, name)) || (name != tensor::kWeights && name != tensor::kMaster)) {
    return {shard(param, name)};
  }
  const Placement& place = ctx_.layout.placement(param);
  const Buffer held = ctx_.state.held(tensor::kWeights, place.bucket);
  std::vector<ShardView> all = {
      ctx_.config.keeps_weights()
          ? ShardView{EncodedBuffer::plain(held.slice(place.offset, place.count))}
          : shard(param, tensor::kWeights)};
  if (optimizer_.has_master(place.bucket) ||
      optimizer_.records(tensor::kCorrection, place.bucket) != nullptr) {
    all.push_back(shard(param, tensor::kMaster));
  }
  if (has_sent_weights(param)) {
    all.push_back(shard(param, tensor::kSentWeights));
  }
  if (ctx_.config.write_back) {
    const Param& callers = ctx_.config.params[ctx_.config.owner(param)];
    all.push_back({{callers.data, place.count, {callers.dtype()}}});
  }
  return all;
}

// Each rank of the root's shard group sends its fragment to the root, in chunks. A copy to or from
// the caller's memory may block, so it is made only once the stream is idle.
void TensorIo::get(size_t param, const std::string& name, void* values, int root, Stream stream) {
  const Mesh& mesh = ctx_.mesh;
  if (mesh.replica_of(mesh.rank()) != mesh.replica_of(root)) return;
  const ShardView own = shard(param, name);
  const Dtype dtype = shape(param, name).dtype;
  const bool is_plain = own.values.encoding == Encoding{dtype};
  const auto hand_out = [&](ConstBuffer part, size_t first) {
    mesh.synchronize(stream);
    ctx_.device().copy_now(element(values, first, dtype), part.data, part.bytes());
  };
  if (mesh.rank() == root && is_plain) hand_out(own.values.stored(), own.first);
  if (!is_sharded(spec(param, name))) return;

  const size_t chunk = transfer_.bytes() / size_of(dtype);
  const int reader = mesh.shard_of(root);
  const std::string label = cat("the getting of ", ctx_.config.params[param].title());
  for (int holder = 0; holder < mesh.shards().size(); ++holder) {
    const bool sends = holder == mesh.shards().rank();
    if (holder == reader && (is_plain || !sends)) continue;
    const Fragment part = ctx_.layout.fragment(param, holder, mesh.shards().size());
    for (size_t done = 0; done < part.count; done += chunk) {
      const Buffer moving{transfer_.data(), std::min(chunk, part.count - done), dtype};
      if (sends && is_plain) {
        ctx_.device().copy(moving.data, own.values.slice(done, 0).data, moving.bytes(), stream);
      } else if (sends) {
        ctx_.kernels().decode(own.values.slice(done, moving.count), moving, stream);
      }
      if (holder != reader) mesh.shards().deliver(moving, holder, reader, label, stream);
      if (mesh.rank() == root) hand_out(moving, part.first + done);
    }
  }
}

void TensorIo::set(size_t param, const std::string& name, const void* values, int root,
                   Stream stream) {
  const Buffer whole = shape(param, name);
  const std::vector<ShardView> targets = copies(param, name);
  const std::string label = cat("the setting of ", ctx_.config.params[param].title());
  const size_t chunk = transfer_.bytes() / size_of(whole.dtype);
  for (size_t first = 0; first < whole.count; first += chunk) {
    const Buffer moving{transfer_.data(), std::min(chunk, whole.count - first), whole.dtype};
    if (ctx_.mesh.rank() == root) {
      ctx_.mesh.synchronize(stream);
      ctx_.device().copy_now(moving.data, element(values, first, whole.dtype), moving.bytes());
    }
    ctx_.mesh.all().run(broadcast_in_place(moving, ctx_.mesh.slice_of(root), label), stream);
    for (const ShardView& target : targets) {
      const size_t begin = std::max(first, target.first);
      const size_t end = std::min(first + moving.count, target.first + target.values.count);
      if (begin >= end) continue;
      ctx_.kernels().encode(moving.slice(begin - first, end - begin),
                            target.values.slice(begin - target.first, end - begin), stream);
    }
  }
}

void TensorIo::initialize(Stream stream) {
  std::string has_data;
  for (const Param& param : ctx_.config.params) has_data += param.data != nullptr ? '1' : '0';
  has_data = ctx_.mesh.all().text_from(0, has_data, "sw_engine_create");
  for (size_t param = 0; param < has_data.size(); ++param) {
    if (has_data[param] == '0' || ctx_.config.params[param].tie) continue;
    set(param, tensor::kWeights, ctx_.config.params[param].data, 0, stream);
  }
}

}  // namespace shardwise
