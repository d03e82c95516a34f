// The files in a checkpoint's folder, and folders of checkpoints.
#pragma once

#include "checkpoint/manifest.hpp"

namespace shardwise::checkpoint {

constexpr const char* kManifestName = "shardwise-manifest.json";

std::string five_digits(size_t number);
// These are never read from a manifest, so it cannot point at another file.
std::string shard_name(const std::string& generation, size_t rank, size_t ranks);
std::string draft_name(const std::string& generation);
// Whether a save makes files of this name.
bool is_own_name(const std::string& name);

// The names of things in a shard.
std::string tensor_key(const std::string& tensor, const std::string& param);
std::string blob_key(const std::string& name, bool per_rank);

// Whether anything has the manifest's name, which is what makes a folder a checkpoint.
bool has_manifest(const Path& folder);
// After an error of the file system, neither is true.
bool lacks_manifest(const Path& folder);
Manifest read_manifest(const Path& folder);

// While one exists, no other save or removal can start in the folder.
class FolderLock {
 public:
  explicit FolderLock(const Path& folder);
  ~FolderLock();
  // Some file systems have no locks.
  bool is_real() const { return is_real_; }

 private:
  Descriptor folder_;
  bool is_real_ = false;
};

// Removes, as far as it can, the shards and drafts of every other generation.
void remove_strays(const Path& folder, const std::string& generation);

// The checkpoint that was saved last in `parent`. It throws if a damaged one might be later.
std::optional<Path> find_latest(const Path& parent);
// Removes all but `count` of the checkpoints beside `folder`, counting it and keeping it. It also
// removes the files of saves that were killed. Other files, and checkpoints that it cannot read,
// stay.
void keep_last(const Path& folder, size_t count);

}  // namespace shardwise::checkpoint
