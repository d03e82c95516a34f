#include "checkpoint/serializer.hpp"

#include <cstring>
#include <set>

#include "core/host/host_device.hpp"
#include "kernels/host/loops.hpp"
#include "sharding/io/host_copies.hpp"

namespace shardwise::checkpoint {
namespace {

// The most that one thread copies at a time.
constexpr size_t kCopyBytes = size_t{1} << 20;

// Returns the ranks' slices of a parameter, in the order of its elements. Rank 0 has all of a
// buffer.
std::vector<StoredPiece> slices_of(const EngineContext& context, size_t param) {
  const Layout& layout = context.layout;
  const Placement& place = layout.placement(param);
  if (place.count == 0) return {};
  if (context.config.params[param].role == Role::kBuffer)
    return {{.file = 0, .count = place.count}};
  const size_t length = layout.buckets()[place.bucket].count / layout.ranks();
  std::vector<StoredPiece> pieces;
  for (auto slice = static_cast<int>(place.offset / length);
       slice * length < place.offset + place.count; ++slice) {
    pieces.push_back({.file = static_cast<size_t>(context.mesh.rank_of(slice)),
                      .count = layout.fragment(param, slice, layout.ranks()).count});
  }
  return pieces;
}

}  // namespace

Metadata shard_metadata() { return {{"format", "pt"}}; }

std::vector<std::string> saved_states(const EngineState& engine, size_t param) {
  const std::vector<StateSpec> specs = engine.tensors.saved(param);
  std::vector<std::string> names(specs.size() - 1);  // The first has the weights.
  std::transform(specs.begin() + 1, specs.end(), names.begin(), std::mem_fn(&StateSpec::name));
  return names;
}

std::vector<std::string> optimizer_states(std::vector<std::string> states) {
  std::erase(states, tensor::kSentWeights);
  return states;
}

void read_progress(const EngineState& engine, Manifest& manifest) {
  Device& device = engine.context.device();
  std::vector<int64_t> steps(manifest.params.size());
  device.copy_now(steps.data(), engine.optimizer.steps().data, engine.optimizer.steps().bytes());
  for (size_t i = 0; i < steps.size(); ++i) manifest.params[i].step = steps[i];
  if (!engine.context.config.scaler) return;
  device.copy_now(&manifest.scaler.emplace(), engine.scaler, sizeof(Scaler::Progress));
}

Serializer::Serializer(const std::vector<EngineState>& engines, const std::vector<Blob>& blobs,
                       const std::vector<Param>& buffers, bool skip_frozen)
    : device_(&engines[0].context.device()) {
  const auto rank = static_cast<size_t>(engines[0].context.mesh.rank());
  for (const EngineState& engine : engines) {
    Manifest own = add_engine(engine, rank, [&](size_t i) {
      const bool is_skipped = skip_frozen && engine.context.config.params[i].role == Role::kFrozen;
      return is_skipped ? std::vector<StoredPiece>() : slices_of(engine.context, i);
    });
    if (rank != 0) continue;  // Only rank 0 writes the manifest.
    read_progress(engine, own);
    if (manifest_.params.empty()) {
      manifest_ = std::move(own);
    } else {
      manifest_.append(std::move(own));
    }
  }
  std::set<std::string> keys;
  for (const Blob& blob : blobs) {
    const std::string key = blob_key(blob.name, blob.per_rank);
    require(keys.insert(key).second, "two blobs are named \"", blob.name, "\"");
    if (!blob.per_rank && rank != 0) continue;
    add(key, element_type(Dtype::kU8), TensorData::on_host({blob.bytes.data(), blob.bytes.size()}));
  }
  if (rank != 0) return;
  for (const Param& buffer : buffers) add_buffer(buffer);
  manifest_.require_unique_names();
  if (!skip_frozen) return;
  manifest_.remove_frozen();
  require(!manifest_.params.empty(),
          "all parameters are frozen, so skip_frozen would save nothing");
}

// Adds the pieces of an engine that lie in `file`, and returns the manifest of that engine alone.
Manifest Serializer::add_engine(const EngineState& engine, size_t file, const PiecesOf& pieces_of) {
  Manifest manifest;
  for (const Optimizer& group : engine.optimizer.groups()) manifest.groups.push_back({group});
  for (const Param& param : engine.context.config.params) {
    const size_t index = manifest.params.size();
    manifest.params.push_back(
        {.name = param.name,
         .type = param.is_frozen_with_master ? &element_type(kStateDtype) : param.type,
         .shape = param.shape,
         .role = param.role,
         .tie = param.tie,
         .group = param.group,
         .states = saved_states(engine, index),
         .pieces = pieces_of(index)});
    if (param.tie) continue;
    size_t first = 0;
    for (const StoredPiece& piece : manifest.params.back().pieces) {
      if (piece.file == file) add_piece(engine, index, first, piece.count);
      first += piece.count;
    }
  }
  return manifest;
}

void Serializer::add(std::string key, const ElementType& type, TensorData data) {
  const ElementType& stored = type_in_shard(type);
  const auto count = static_cast<int64_t>(data.bytes() / (stored.bits / 8));
  tensors_.push_back({.name = std::move(key), .type = &stored, .shape = {count}});
  data_.push_back(data);
}

// Adds `count` elements of each saved tensor of a parameter, from element `first` on.
void Serializer::add_piece(const EngineState& engine, size_t param, size_t first, size_t count) {
  const Param& given = engine.context.config.params[param];
  for (const StateSpec& spec : engine.tensors.saved(param)) {
    // The weights keep the model's type, of which an encoding knows only the carrier.
    const bool is_weights = spec.name == tensor::kWeights;
    const ShardView shard = engine.tensors.shard(param, spec.name);
    add(tensor_key(spec.name == tensor::kMaster ? kWeights : spec.name, given.name),
        is_weights ? *given.type : element_type(kStateDtype),
        {.values = shard.values.slice(first - shard.first, count),
         .dtype = spec.shown_dtype(),
         .device = shard.is_on_host ? nullptr : &engine.context.device()});
  }
}

// Adds a buffer that no engine knows.
void Serializer::add_buffer(const Param& buffer) {
  const ConstBuffer values{buffer.data, buffer.count(), buffer.dtype()};
  require(values.data != nullptr || values.count == 0, "the data of buffer \"", buffer.name,
          "\" is NULL");
  manifest_.params.push_back(
      {.name = buffer.name, .type = buffer.type, .shape = buffer.shape, .role = Role::kBuffer});
  if (values.count == 0) return;
  manifest_.params.back().pieces = {{.file = 0, .count = values.count}};
  add(tensor_key(kWeights, buffer.name), *buffer.type, TensorData::on_host(values));
}

void Serializer::TensorData::copy_to(void* host, size_t offset, size_t length) const {
  const auto read = [this](ConstBuffer from, void* into) {
    if (device != nullptr) return device->copy_now(into, from.data, from.bytes());
    if (from.count > 0) std::memcpy(into, from.data, from.bytes());
  };
  if (is_plain()) return read({element(values.data, offset, Dtype::kU8), length}, host);
  const size_t count = length / size_of(dtype);
  read_decoded(values.slice(offset / size_of(dtype), count), {host, count, dtype}, read);
}

// The copies keep their encoding, so a save in the background takes no more memory than the state.
void Serializer::detach() {
  const std::shared_ptr<Device> host = open_device({.threads = 1});
  std::vector<Buffer> shapes;
  for (const TensorData& data : data_)
    shapes.insert(shapes.end(), {data.values.stored(), data.values.base});
  copies_ = Arena(local(*host), shapes);
  for (size_t i = 0; i < shapes.size(); ++i) {
    const TensorData part{EncodedBuffer::plain(shapes[i]), shapes[i].dtype, data_[i / 2].device};
    part.copy_to(copies_[i].data, 0, part.bytes());
  }
  for (size_t i = 0; i < data_.size(); ++i) {
    data_[i].values.data = copies_[2 * i].data;
    data_[i].values.base = copies_[2 * i + 1];
    data_[i].device = nullptr;
  }
}

FileChecksum Serializer::write(File file) const {
  std::vector<std::byte> staged;
  const auto source = [&](size_t index, uint64_t offset, size_t bytes) -> const std::byte* {
    const TensorData& data = data_[index];
    if (data.device == nullptr && data.is_plain()) {
      return element(data.values.data, offset, Dtype::kU8);
    }
    staged.resize(std::max(staged.size(), bytes));
    data.copy_to(staged.data(), offset, bytes);
    return staged.data();
  };
  return write_tensors(std::move(file), tensors_, shard_metadata(), Checksums::kWith, source);
}

// What lies on the host as it is stored goes past the cache, on all of the engine's threads.
void Serializer::write(std::byte* memory) const {
  struct Copy {
    std::byte* to;
    const std::byte* from;
    size_t bytes;
  };
  const FileLayout layout = lay_out(tensors_, shard_metadata(), Checksums::kWithout);
  std::byte* next = std::ranges::copy(std::as_bytes(std::span(layout.header)), memory).out;
  std::vector<Copy> copies;
  for (const size_t index : layout.order) {
    const TensorData& data = data_[index];
    const bool is_ready = data.device == nullptr && data.is_plain();
    if (!is_ready) data.copy_to(next, 0, data.bytes());
    for (size_t done = 0; is_ready && done < data.bytes(); done += kCopyBytes) {
      copies.push_back({.to = next + done,
                        .from = element(data.values.data, done, Dtype::kU8),
                        .bytes = std::min(kCopyBytes, data.bytes() - done)});
    }
    next += data.bytes();
  }
  const host::Output output = host::output_for(next - memory);
  const auto copy = [&](size_t i) {
    host::copy(copies[i].to, copies[i].from, copies[i].bytes, output);
  };
  const std::shared_ptr<ThreadPool> pool = device_->has_host_memory()
                                               ? static_cast<HostDevice*>(device_)->pool()
                                               : std::make_shared<ThreadPool>(1);
  pool->for_each(copies.size(), next - memory, copy);
}

FileChecksum Serializer::in_memory() const {
  const std::string header = lay_out(tensors_, shard_metadata(), Checksums::kWithout).header;
  FileChecksum file{.file_bytes = header.size(), .checksum = checksum(header)};
  for (const TensorData& data : data_) file.file_bytes += data.bytes();
  return file;
}

}  // namespace shardwise::checkpoint
