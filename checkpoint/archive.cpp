#include "checkpoint/archive.hpp"

#include <set>

#include "checkpoint/json.hpp"
#include "checkpoint/legacy_set.hpp"
#include "kernels/host/loops.hpp"

namespace shardwise::checkpoint {
namespace {

constexpr size_t kMaxOpenFiles = 4;

}  // namespace

void check_range(const StoredParam& param, ConstBuffer values, Dtype dtype) {
  constexpr double kPastF16 = 65520;
  const double largest = dtype == Dtype::kF16 ? host::norm(values, HUGE_VAL) : 0;
  if (largest >= kPastF16 && is_finite(largest)) {
    fail(Status::kArgument, in_quotes(param.name), " has a value of size ", largest,
         ", which fp16 cannot hold");
  }
}

Archive::Archive(const Path& path) : path_(path) {
  if (path.filename() == kManifestName) path_ = parent_of(path);
  if (SnapshotPath::has_scheme(path)) {
    path_ = SnapshotReader::kName;
    manifest_ = snapshot_.emplace(path).read_manifest();
    ranks_ = manifest_.files.size();
    files_.resize(ranks_);
  } else if (has_manifest(path_)) {
    open_checkpoints({path_});
  } else if (is_present(path / kSetListName)) {
    open_checkpoints(read_set_members(path));
  } else if (!is_folder(path) && path.extension() == ".json") {
    open_index(path);
  } else if (!is_folder(path)) {
    add_file(path);
  } else if (is_present(path / kModelName)) {
    add_file(path / kModelName);
  } else {
    require_file(is_present(path / kIndexName), path.native(),
                 ": it is not a checkpoint: it has no ", kManifestName, ", ", kModelName, " or ",
                 kIndexName);
    open_index(path / kIndexName);
  }
}

Archive::Archive(Manifest manifest, size_t index, File shard)
    : path_(shard.path()), manifest_(std::move(manifest)), files_(manifest_.files.size()) {
  files_[index] = std::make_unique<TensorReader>(std::move(shard), manifest_.files[index]);
}

// Opens one checkpoint, or the members of a legacy set as one.
void Archive::open_checkpoints(const std::vector<Path>& folders) {
  for (const Path& folder : folders) {
    Manifest member = read_manifest(folder);
    const size_t count = member.files.size();
    for (size_t rank = 0; rank < count; ++rank) {
      shard_paths_.push_back(folder / shard_name(member.generation, rank, count));
    }
    if (!is_checkpoint()) {
      manifest_ = std::move(member);
      ranks_ = count;
    } else {
      require_file(count == ranks_, folder.native(), ": it is from another save");
      manifest_.append(std::move(member));
      as_file_errors([&] { manifest_.require_unique_names(); });
    }
  }
  files_.resize(shard_paths_.size());
}

// Adds a file of ordinary weights. It may be a link, since Hugging Face's cache is made of those.
void Archive::add_file(const Path& path) {
  files_.push_back(
      std::make_unique<TensorReader>(File::open(path, File::Links::kFollow), std::nullopt));
  note_open(files_.size() - 1);
  for (const TensorInfo& info : files_.back()->tensors()) {
    require_file(!info.name.empty() && info.name.find('\0') == std::string::npos, path.native(),
                 ": a tensor's name is empty, or has a NUL");
    StoredParam& param = manifest_.params.emplace_back(
        StoredParam{.name = info.name,
                    .type = info.type,
                    .shape = info.shape,
                    .role = info.type->is_trainable() ? Role::kTrained : Role::kFrozen});
    param.pieces = {{.file = files_.size() - 1, .count = param.count()}};
  }
}

void Archive::open_index(const Path& index) {
  Index file_of = parse_file(index, File::Links::kFollow, parse_index);
  std::set<std::string> names;
  for (const auto& [tensor, file] : file_of) names.insert(file);
  for (const std::string& name : names) add_file(parent_of(index) / name);

  // The index decides which tensors there are.
  std::erase_if(manifest_.params, [&](const StoredParam& param) {
    const auto listed = file_of.find(param.name);
    if (listed == file_of.end() ||
        listed->second != files_[param.pieces[0].file]->path().filename())
      return true;
    file_of.erase(listed);
    return false;
  });
  if (file_of.empty()) return;
  fail(Status::kFile, index.native(), ": it lists ", in_quotes(file_of.begin()->first), ", but ",
       in_quotes(file_of.begin()->second), " has no such tensor");
}

const TensorReader& Archive::file(size_t index) {
  if (!files_[index]) {
    require(!is_local_state(), path_.native(), " does not fit this engine: it has other shards");
    files_[index] = std::make_unique<TensorReader>(
        snapshot_ ? snapshot_->open_shard(index)
                  : File::open(shard_paths_[index], File::Links::kRefuse),
        manifest_.files[index]);
  }
  files_[index]->resume();
  note_open(index);
  return *files_[index];
}

// Records that a file has a descriptor, and suspends the oldest file if too many have one.
void Archive::note_open(size_t index) {
  if (std::ranges::count(open_, index) > 0) return;
  open_.push_back(index);
  if (open_.size() <= kMaxOpenFiles) return;
  files_[open_.front()]->suspend();
  open_.pop_front();
}

const StoredParam* Archive::find(const std::string& name) {
  // An earlier call may have run out of memory midway.
  if (by_name_.size() < manifest_.params.size()) {
    for (const StoredParam& param : manifest_.params) by_name_.emplace(param.name, &param);
  }
  const auto found = by_name_.find(name);
  return found != by_name_.end() ? found->second : nullptr;
}

const ElementType& Archive::stored_type(const StoredParam& param) const {
  return is_checkpoint() && param.role == Role::kTrained ? element_type(kStateDtype) : *param.type;
}

void Archive::read(const StoredParam& param, const std::string& tensor, size_t first, size_t count,
                   std::byte* into) {
  const ElementType& stored = stored_type(param);
  const ElementType& type = is_checkpoint() ? type_in_shard(stored) : stored;
  const size_t width = size_of(stored.carrier);
  const std::string key = is_checkpoint() ? tensor_key(tensor, param.name) : param.name;
  size_t start = 0;
  for (const StoredPiece& piece : param.pieces) {
    const size_t begin = std::max(first, start);
    const size_t end = std::min(first + count, start + piece.count);
    if (begin < end) {
      const TensorReader& reader = file(piece.file);
      const TensorInfo* info = reader.find(key);
      if (info == nullptr || info->type != &type || info->bytes() != piece.count * width) {
        fail(Status::kFile, reader.path().native(), ": it lacks tensor ", in_quotes(key),
             " as the manifest describes it");
      }
      if (into != nullptr) {
        reader.read(*info, (begin - start) * width,
                    {into + (begin - first) * width, (end - begin) * width});
      }
    }
    start += piece.count;
  }
}

void Archive::read_as(const StoredParam& param, const std::string& tensor, size_t first,
                      Buffer into) {
  const Dtype stored = stored_type(param).carrier;
  if (stored == into.dtype)
    return read(param, tensor, first, into.count, static_cast<std::byte*>(into.data));
  uncast_.resize(std::max(uncast_.size(), into.count * size_of(stored)));
  read(param, tensor, first, into.count, uncast_.data());
  const void* from = uncast_.data();
  check_range(param, {from, into.count, stored}, into.dtype);
  host::sum({{{&from, 1}, 0, stored}, into, {}, host::Output::kToCache});
}

void Archive::read_whole(const std::string& name, std::span<std::byte> into) {
  const StoredParam* found = find(name);
  require(found != nullptr, path_.native(), " has no tensor ", in_quotes(name));
  const StoredParam& param = owner(*found);
  const Buffer whole{into.data(), param.count(), param.type->carrier};
  require(into.size() == whole.bytes(), in_quotes(name), " has ", whole.bytes(),
          " bytes, but values has ", into.size());
  for (size_t first = 0; first < whole.count; first += kChunkBytes) {
    read_as(param, kWeights, first, whole.slice(first, std::min(kChunkBytes, whole.count - first)));
  }
}

std::string Archive::blob_suffix(size_t file) const {
  return file < ranks() ? "" : cat("@", file / ranks());
}

std::optional<std::vector<std::byte>> Archive::blob(std::string name, std::optional<size_t> rank) {
  if (rank.value_or(0) >= ranks()) return std::nullopt;
  size_t index = rank.value_or(0);
  for (size_t later = index + ranks(); later < files_.size(); later += ranks()) {
    if (name.ends_with(blob_suffix(later))) index = later;
  }
  name.resize(name.size() - blob_suffix(index).size());
  const TensorReader& reader = file(index);
  const TensorInfo* info = reader.find(blob_key(name, rank.has_value()));
  if (info == nullptr) return std::nullopt;
  require_file(info->bytes() <= kMaxBlobBytes, reader.path().native(), ": blob ", in_quotes(name),
               " is past the limit of 1 GiB");
  std::vector<std::byte> bytes(info->bytes());
  reader.read(*info, 0, bytes);
  return bytes;
}

uint64_t Archive::sample(const StoredParam& param, size_t count) {
  count = std::min(count, param.count());
  std::string bytes = param.describe();
  const size_t start = bytes.size();
  bytes.resize(start + count * size_of(stored_type(param).carrier));
  read(param, kWeights, 0, count, reinterpret_cast<std::byte*>(&bytes[start]));
  return checksum(bytes);
}

void Archive::check_sizes() const {
  for (size_t i = 0; i < shard_paths_.size(); ++i) {
    const File shard = File::open(shard_paths_[i], File::Links::kRefuse);
    require_file(shard.size() == manifest_.files[i].file_bytes, shard.path().native(),
                 ": it has another size than was saved");
  }
}

void Archive::verify(const Progress& progress) {
  for (const StoredParam& param : manifest_.params) {
    read(param, kWeights, 0, param.count(), nullptr);
    for (const std::string& state : param.states) read(param, state, 0, param.count(), nullptr);
  }
  uint64_t total = 0;
  for (size_t index = 0; index < files_.size(); ++index) {
    for (const TensorInfo& info : file(index).tensors()) total += info.bytes();
  }
  uint64_t done = 0;
  for (size_t index = 0; index < files_.size(); ++index) {
    verify_file(index, [&](size_t bytes) { progress(done += bytes, total); });
  }
}

void Archive::verify_file(size_t index, const std::function<void(size_t bytes)>& on_read) {
  std::vector<std::byte> chunk(kChunkBytes);
  const TensorReader& reader = file(index);
  for (const TensorInfo& info : reader.tensors()) {
    for (uint64_t offset = 0; offset < info.bytes(); offset += kChunkBytes) {
      const size_t length = std::min<uint64_t>(kChunkBytes, info.bytes() - offset);
      reader.read(info, offset, std::span(chunk).first(length));
      on_read(length);
    }
  }
}

}  // namespace shardwise::checkpoint
