#include "checkpoint/archive.hpp"

#include <set>

#include "kernels/host/loops.hpp"

namespace shardwise::checkpoint {
namespace {

constexpr size_t kMaxOpenFiles = 4;

}  // namespace

Archive::Archive(const Path& path) : path_(path) {
  if (path.filename() == kManifestName) path_ = parent_of(path);
  std::error_code ignored;
  if (has_manifest(path_)) {
    manifest_ = read_manifest(path_);
    files_.resize(manifest_.seals.size());
  } else if (!std::filesystem::is_directory(path, ignored)) {
    path.extension() == ".json" ? open_index(path) : add_file(path);
  } else if (is_present(path / kModelName)) {
    add_file(path / kModelName);
  } else {
    demand(is_present(path / kIndexName), path.native(), ": it is not a checkpoint: it has no ",
           kManifestName, ", ", kModelName, " or ", kIndexName);
    open_index(path / kIndexName);
  }
}

// Hugging Face's cache is made of links.
void Archive::add_file(const Path& path) {
  files_.push_back(
      std::make_unique<TensorReader>(File::open(path, File::Links::kFollow), std::nullopt));
  note_open(files_.size() - 1);
  for (const Entry& entry : files_.back()->entries()) {
    demand(!entry.name.empty() && entry.name.find('\0') == std::string::npos, path.native(),
           ": a tensor's name is empty, or has a NUL");
    StoredParam& param = manifest_.params.emplace_back(
        StoredParam{entry.name, entry.type, entry.shape,
                    entry.type->is_trainable() ? Role::kTrained : Role::kFrozen});
    param.pieces = {{files_.size() - 1, param.count()}};
  }
}

void Archive::open_index(const Path& index) {
  const std::string json = File::open(index, File::Links::kFollow).read_all(kMaxJsonBytes);
  std::map<std::string, std::string> homes;
  about(index.native(), [&] { homes = parse_index(json); });
  std::set<std::string> names;
  for (const auto& [tensor, file] : homes) names.insert(file);
  for (const std::string& name : names) add_file(parent_of(index) / name);

  // The index decides which tensors there are.
  std::erase_if(manifest_.params, [&](const StoredParam& param) {
    const auto home = homes.find(param.name);
    if (home == homes.end() || home->second != files_[param.pieces[0].file]->path().filename())
      return true;
    homes.erase(home);
    return false;
  });
  if (homes.empty()) return;
  fail(Status::kFile, index.native(), ": it lists ", in_quotes(homes.begin()->first), ", but ",
       in_quotes(homes.begin()->second), " has no such tensor");
}

const TensorReader& Archive::file(size_t index) {
  if (!files_[index]) {
    const Path path = path_ / shard_name(manifest_.generation, index, files_.size());
    files_[index] = std::make_unique<TensorReader>(File::open(path, File::Links::kRefuse),
                                                   manifest_.seals[index]);
  }
  files_[index]->resume();
  note_open(index);
  return *files_[index];
}

void Archive::note_open(size_t index) {
  if (std::ranges::count(open_, index) > 0) return;
  open_.push_back(index);
  if (open_.size() <= kMaxOpenFiles) return;
  files_[open_.front()]->suspend();
  open_.pop_front();
}

const ElementType& Archive::stored_type(const StoredParam& param) const {
  return is_checkpoint() && param.role == Role::kTrained ? element_type(Dtype::kF32) : *param.type;
}

void Archive::read(const StoredParam& param, const std::string& tensor, size_t first, size_t count,
                   std::byte* into) {
  const ElementType& type = is_checkpoint() ? type_in_shard(stored_type(param)) : *param.type;
  const size_t width = size_of(stored_type(param).carrier);
  const std::string key = is_checkpoint() ? tensor_key(tensor, param.name) : param.name;
  size_t start = 0;
  for (const Piece& piece : param.pieces) {
    const size_t begin = std::max(first, start);
    const size_t end = std::min(first + count, start + piece.count);
    if (begin < end) {
      const TensorReader& reader = file(piece.file);
      const Entry* entry = reader.find(key);
      if (entry == nullptr || entry->type != &type || entry->bytes() != piece.count * width) {
        fail(Status::kFile, reader.path().native(), ": it lacks tensor ", in_quotes(key),
             " as the manifest describes it");
      }
      if (into != nullptr) {
        reader.read(*entry, (begin - start) * width,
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
  constexpr double kPastF16 = 65520;
  const double largest =
      into.dtype == Dtype::kF16 ? host::norm({from, into.count, stored}, HUGE_VAL) : 0;
  if (largest >= kPastF16 && is_finite(largest)) {
    fail(Status::kArgument, in_quotes(param.name), " has a value of size ", largest,
         ", which fp16 cannot hold");
  }
  host::sum({{{&from, 1}, 0, stored}, into, {}, host::Output::kToCache});
}

void Archive::read_whole(const std::string& name, std::span<std::byte> into) {
  if (by_name_.empty()) {
    for (const StoredParam& param : manifest_.params) by_name_.emplace(param.name, &param);
  }
  const auto found = by_name_.find(name);
  require(found != by_name_.end(), path_.native(), " has no tensor ", in_quotes(name));
  const StoredParam& param = owner(*found->second);
  const Buffer whole{into.data(), param.count(), param.type->carrier};
  require(into.size() == whole.bytes(), in_quotes(name), " has ", whole.bytes(),
          " bytes, but values has ", into.size());
  for (size_t first = 0; first < whole.count; first += kChunkBytes) {
    read_as(param, kWeights, first, whole.slice(first, std::min(kChunkBytes, whole.count - first)));
  }
}

std::optional<std::vector<std::byte>> Archive::blob(const std::string& name,
                                                    std::optional<size_t> rank) {
  if (!is_checkpoint() || rank.value_or(0) >= files_.size()) return std::nullopt;
  const TensorReader& reader = file(rank.value_or(0));
  const Entry* entry = reader.find(blob_key(name, rank.has_value()));
  if (entry == nullptr) return std::nullopt;
  demand(entry->bytes() <= kMaxBlobBytes, reader.path().native(), ": blob ", in_quotes(name),
         " is past the limit of 1 GiB");
  std::vector<std::byte> bytes(entry->bytes());
  reader.read(*entry, 0, bytes);
  return bytes;
}

uint64_t Archive::sample(const StoredParam& param, size_t count) {
  count = std::min(count, param.count());
  std::string bytes = param.describe();
  const size_t start = bytes.size();
  bytes.resize(start + count * size_of(stored_type(param).carrier));
  read(param, kWeights, 0, count, reinterpret_cast<std::byte*>(&bytes[start]));
  return checksum(std::as_bytes(std::span(bytes)));
}

void Archive::verify(const Progress& progress) {
  for (const StoredParam& param : manifest_.params) {
    read(param, kWeights, 0, param.count(), nullptr);
    for (const std::string& state : param.states) read(param, state, 0, param.count(), nullptr);
  }
  uint64_t total = 0;
  for (size_t index = 0; index < files_.size(); ++index) {
    for (const Entry& entry : file(index).entries()) total += entry.bytes();
  }
  std::vector<std::byte> chunk(kChunkBytes);
  uint64_t done = 0;
  for (size_t index = 0; index < files_.size(); ++index) {
    const TensorReader& reader = file(index);
    for (const Entry& entry : reader.entries()) {
      for (uint64_t offset = 0; offset < entry.bytes(); offset += kChunkBytes) {
        const size_t length = std::min<uint64_t>(kChunkBytes, entry.bytes() - offset);
        reader.read(entry, offset, std::span(chunk).first(length));
        progress(done += length, total);
      }
    }
  }
}

}  // namespace shardwise::checkpoint
