// Reads a checkpoint, or ordinary safetensors weights, by parameter and range of elements.
#pragma once

#include <deque>
#include <memory>

#include "checkpoint/folder.hpp"
#include "checkpoint/index.hpp"
#include "checkpoint/snapshots/reader.hpp"

namespace shardwise::checkpoint {

// The name of a parameter's stored weights, which are its master weights if it has any.
constexpr const char* kWeights = "weights";
constexpr const char* kModelName = "model.safetensors";
constexpr size_t kMaxBlobBytes = size_t{1} << 30;

// A callback that is told of the bytes done so far, and in all.
using Progress = std::function<void(uint64_t done, uint64_t total)>;

// An open checkpoint or model. It opens a checkpoint's shards only when they are needed, and keeps
// only a few files open.
class Archive {
 public:
  // Opens a checkpoint's folder, a safetensors file, an index, or a folder with either of those, or
  // the path of a snapshot that this job's launcher holds.
  explicit Archive(const Path& path);
  // Opens a checkpoint of which there is only one shard, in memory: the file number `index`.
  Archive(Manifest manifest, size_t index, File shard);

  const Path& path() const { return path_; }
  bool is_checkpoint() const { return !manifest_.generation.empty(); }
  // A local state copies with its device, so `read` can write to that device's memory.
  bool is_local_state() const { return is_checkpoint() && shard_paths_.empty() && !snapshot_; }
  // How many ranks saved the checkpoint; 0 for ordinary weights.
  size_t ranks() const { return ranks_; }
  // The manifest of ordinary weights is made up, and has only parameters.
  const Manifest& manifest() const { return manifest_; }
  // Returns the parameter of that name, or null.
  const StoredParam* find(const std::string& name);
  // Returns the parameter that has the values of `param`: itself, unless it is tied to another.
  const StoredParam& owner(const StoredParam& param) const {
    return param.tie ? manifest_.params[*param.tie] : param;
  }
  size_t file_count() const { return files_.size(); }
  // Opens one of the files. The reader can read until the next call.
  const TensorReader& file(size_t index);

  // Returns the type in which a parameter's tensors are stored.
  const ElementType& stored_type(const StoredParam& param) const;
  // Checks that these elements of an owner's tensor are where they should be. Then reads them, as
  // they are stored, unless `into` is null.
  void read(const StoredParam& param, const std::string& tensor, size_t first, size_t count,
            std::byte* into);
  // Reads elements of an owner's tensor from `first` on, and casts them to the type of `into`.
  void read_as(const StoredParam& param, const std::string& tensor, size_t first, Buffer into);
  // Reads all weights of a parameter, in the model's type.
  void read_whole(const std::string& name, std::span<std::byte> into);
  // Returns a checksum of an owner's shape and of at most `count` of its first weights.
  uint64_t sample(const StoredParam& param, size_t count);

  // Reads the blob of a rank, or without one a shared blob. Nothing if there is no such blob.
  std::optional<std::vector<std::byte>> blob(std::string name, std::optional<size_t> rank);
  // Returns what the names of the blobs in a file end with. That is nothing, except in a legacy
  // set, whose members use the same names: there it is "@N" for each member N but the first.
  std::string blob_suffix(size_t file) const;

  // Checks that every shard has the size that was saved, without reading any.
  void check_sizes() const;
  // Reads everything, and throws at the first damage.
  void verify(const Progress& progress);
  // Reads all of one file, and tells `on_read` the size of each piece.
  void verify_file(size_t index, const std::function<void(size_t bytes)>& on_read);

 private:
  void open_checkpoints(const std::vector<Path>& folders);
  void open_index(const Path& index);
  void add_file(const Path& path);
  void note_open(size_t index);

  Path path_;
  Manifest manifest_;
  // A legacy set reads as one checkpoint that has the files of all its members, one after another.
  size_t ranks_ = 0;
  std::vector<Path> shard_paths_;
  std::optional<SnapshotReader> snapshot_;
  std::vector<std::unique_ptr<TensorReader>> files_;
  // The files that have a descriptor, the oldest first.
  std::deque<size_t> open_;
  std::unordered_map<std::string_view, const StoredParam*> by_name_;
  // Values that wait to be cast.
  std::vector<std::byte> uncast_;
};

// Throws if a finite one of a parameter's `values`, on the host, would overflow as `dtype`.
void check_range(const StoredParam& param, ConstBuffer values, Dtype dtype);

// Lists all that an archive holds, for people or as JSON.
std::string describe(Archive& archive, bool json);

}  // namespace shardwise::checkpoint
