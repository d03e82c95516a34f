// A checkpoint, or ordinary safetensors weights, open for reading by parameter.
#pragma once

#include <deque>
#include <memory>

#include "checkpoint/folder.hpp"
#include "checkpoint/index.hpp"

namespace shardwise::checkpoint {

constexpr const char* kWeights = "weights";
constexpr const char* kModelName = "model.safetensors";
constexpr size_t kMaxBlobBytes = size_t{1} << 30;

// Is told of the bytes done so far, and in all.
using Progress = std::function<void(uint64_t done, uint64_t total)>;

// A checkpoint's shards are opened only when they are needed, and only a few files stay open.
class Archive {
 public:
  // A checkpoint's folder, a safetensors file, an index, or a folder with either of those.
  explicit Archive(const Path& path);

  const Path& path() const { return path_; }
  bool is_checkpoint() const { return !manifest_.generation.empty(); }
  // Ordinary weights have one too, with parameters only.
  const Manifest& manifest() const { return manifest_; }
  const StoredParam& owner(const StoredParam& param) const {
    return param.tie ? manifest_.params[*param.tie] : param;
  }
  size_t file_count() const { return files_.size(); }
  // It can read until the next call.
  const TensorReader& file(size_t index);

  // A checkpoint has fp32 master weights.
  const ElementType& stored_type(const StoredParam& param) const;
  // Checks that these elements of an owner's tensor are where they should be. Then reads them, as
  // they are stored, unless `into` is null.
  void read(const StoredParam& param, const std::string& tensor, size_t first, size_t count,
            std::byte* into);
  // The same, into elements of another float type if need be.
  void read_as(const StoredParam& param, const std::string& tensor, size_t first, Buffer into);

  // All weights of a parameter, in its own type.
  void read_whole(const std::string& name, std::span<std::byte> into);

  // A checksum of an owner's shape and of at most `count` of its first weights.
  uint64_t sample(const StoredParam& param, size_t count);

  // Of a rank, or shared.
  std::optional<std::vector<std::byte>> blob(const std::string& name, std::optional<size_t> rank);
  // Reads everything.
  void verify(const Progress& progress);

 private:
  void open_index(const Path& index);
  void add_file(const Path& path);
  void note_open(size_t index);

  Path path_;
  Manifest manifest_;
  std::vector<std::unique_ptr<TensorReader>> files_;
  // The files that have a descriptor, the oldest first.
  std::deque<size_t> open_;
  std::unordered_map<std::string_view, const StoredParam*> by_name_;
  std::vector<std::byte> uncast_;
};

// For people, or as JSON.
std::string describe(Archive& archive, bool json);

}  // namespace shardwise::checkpoint
