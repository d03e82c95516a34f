// Names and cleans up the files in a checkpoint's folder.
//
// A save that is running has a *draft*, which becomes the manifest. To end a save or a checkpoint,
// that file is renamed to a *tombstone*. The save can then no longer commit, and its shards are
// known to be worthless even if their removal is cut short.
#pragma once

#include <set>

#include "checkpoint/manifest.hpp"

namespace shardwise::checkpoint {

constexpr const char* kManifestName = "shardwise-manifest.json";
constexpr const char* kLockName = "shardwise.lock";

std::string five_digits(size_t number);
// The names of a save's files. They are never read from a manifest, so it cannot point at another
// file.
std::string shard_name(const std::string& generation, size_t rank, size_t ranks);
std::string draft_name(const std::string& generation);
std::string tombstone_name(const std::string& generation);
// Whether a save makes files of this name.
bool is_reserved_name(const std::string& name);

// The names under which a shard file holds a tensor of a parameter, and a blob.
std::string tensor_key(const std::string& tensor, const std::string& param);
std::string blob_key(const std::string& name, bool per_rank);

// Whether anything has the manifest's name, which is what makes a folder a checkpoint.
bool has_manifest(const Path& folder);
Manifest read_manifest(const Path& folder);

// The generations that have each kind of file in a folder.
struct Generations {
  explicit Generations(const Path& folder);

  std::set<std::string> with_shards;
  std::set<std::string> with_draft;
  std::set<std::string> with_tombstone;
  bool has_manifest = false;
};

// Turns a save's draft into a tombstone, unless that save has ended.
void cancel_save(const Path& folder, const std::string& generation);
// Removes, as far as it can, the shards that belong neither to the manifest nor to a draft. Without
// a manifest that can be read, it removes only those that have a tombstone.
void remove_orphan_shards(const Path& folder);
// Cancels every save that has a draft in `folder`, and removes the orphan shards.
void remove_unfinished_saves(const Path& folder);

}  // namespace shardwise::checkpoint
