#include "checkpoint/folder.hpp"

#include <fnmatch.h>

namespace shardwise::checkpoint {
namespace {

constexpr size_t kGenerationDigits = 16;

// Returns the generation in the name of a shard, a draft or a tombstone, or nothing for other
// names.
std::optional<std::string> generation_of(const std::string& name) {
  const std::string tag = joined(std::vector<std::string>(kGenerationDigits, "[0-9a-f]"), "");
  const std::string number = "[0-9][0-9][0-9][0-9][0-9]";
  const std::string shard = cat("shard-", number, "-of-", number, "-", tag, ".safetensors");
  for (const std::string& pattern : {shard, draft_name(tag), tombstone_name(tag)}) {
    if (fnmatch(pattern.c_str(), name.c_str(), 0) != 0) continue;
    return name.substr(name.rfind('.') - kGenerationDigits, kGenerationDigits);
  }
  return std::nullopt;
}

}  // namespace

std::string five_digits(size_t number) { return cat(100'000 + number).substr(1); }

std::string shard_name(const std::string& generation, size_t rank, size_t ranks) {
  return cat("shard-", five_digits(rank), "-of-", five_digits(ranks), "-", generation,
             ".safetensors");
}

std::string draft_name(const std::string& generation) {
  return cat("shardwise-", generation, ".draft");
}

std::string tombstone_name(const std::string& generation) {
  return cat("shardwise-", generation, ".removed");
}

bool is_reserved_name(const std::string& name) {
  return name == kManifestName || name == kLockName || generation_of(name);
}

// Keys cannot collide, since a tensor's own name has no slash and is not empty.
std::string tensor_key(const std::string& tensor, const std::string& param) {
  return cat(tensor, "/", param);
}

std::string blob_key(const std::string& name, bool per_rank) {
  return cat(per_rank ? "/rank-blob/" : "/blob/", name);
}

bool has_manifest(const Path& folder) { return is_present(folder / kManifestName); }

Manifest read_manifest(const Path& folder) {
  return parse_file(folder / kManifestName, File::Links::kRefuse, parse_manifest);
}

Generations::Generations(const Path& folder) {
  for (const Path& path : list_folder(folder)) {
    const std::string name = path.filename();
    has_manifest |= name == kManifestName;
    const std::optional<std::string> generation = generation_of(name);
    if (!generation) continue;
    if (name == draft_name(*generation)) {
      with_draft.insert(*generation);
    } else if (name == tombstone_name(*generation)) {
      with_tombstone.insert(*generation);
    } else {
      with_shards.insert(*generation);
    }
  }
}

void cancel_save(const Path& folder, const std::string& generation) {
  const Path draft = folder / draft_name(generation);
  if (rename(draft.c_str(), (folder / tombstone_name(generation)).c_str()) != 0 &&
      errno != ENOENT) {
    fail_on(draft, "put it aside");
  }
}

// Without locks another save may commit meanwhile. It has a draft until then and the manifest from
// then on, so the manifest is read last.
void remove_orphan_shards(const Path& folder) {
  const Generations found(folder);
  std::set<std::string> orphans = found.with_shards;
  std::erase_if(orphans, [&](const std::string& g) { return is_present(folder / draft_name(g)); });
  std::optional<std::string> committed;
  despite_errors([&] { committed = read_manifest(folder).generation; });
  std::erase_if(orphans, [&](const std::string& g) {
    return committed ? g == *committed : !found.with_tombstone.contains(g);
  });
  remove_files(folder, [&](const std::string& name) {
    return name.ends_with(".safetensors") && orphans.contains(generation_of(name).value_or(""));
  });
  for (const std::string& g : found.with_tombstone) unlink((folder / tombstone_name(g)).c_str());
}

void remove_unfinished_saves(const Path& folder) {
  for (const std::string& generation : Generations(folder).with_draft)
    cancel_save(folder, generation);
  remove_orphan_shards(folder);
}

}  // namespace shardwise::checkpoint
