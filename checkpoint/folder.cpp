#include "checkpoint/folder.hpp"

#include <fnmatch.h>

namespace shardwise::checkpoint {
namespace {

constexpr size_t kGenerationDigits = 16;

std::string repeated(const char* pattern, size_t times) {
  std::string all;
  for (size_t i = 0; i < times; ++i) all += pattern;
  return all;
}

// The generation in the name of a shard, a draft or a tombstone.
std::optional<std::string> generation_of(const std::string& name) {
  const std::string tag = repeated("[0-9a-f]", kGenerationDigits);
  const std::string number = repeated("[0-9]", 5);
  const std::string shard = cat("shard-", number, "-of-", number, "-", tag, ".safetensors");
  for (const std::string& pattern : {shard, draft_name(tag), tombstone_name(tag)}) {
    if (fnmatch(pattern.c_str(), name.c_str(), 0) != 0) continue;
    return name.substr(name.rfind('.') - kGenerationDigits, kGenerationDigits);
  }
  return std::nullopt;
}

std::optional<std::string> committed_generation(const Path& folder) {
  try {
    return read_manifest(folder).generation;
  } catch (const Error&) {
    return std::nullopt;
  }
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

bool is_own_name(const std::string& name) {
  return name == kManifestName || name == kLockName || generation_of(name);
}

// A tensor's own name has no slash, and is not empty.
std::string tensor_key(const std::string& tensor, const std::string& param) {
  return cat(tensor, "/", param);
}

std::string blob_key(const std::string& name, bool per_rank) {
  return cat(per_rank ? "/rank-blob/" : "/blob/", name);
}

bool has_manifest(const Path& folder) { return is_present(folder / kManifestName); }

Manifest read_manifest(const Path& folder) {
  const File file = File::open(folder / kManifestName, File::Links::kRefuse);
  const std::string json = file.read_all(kMaxJsonBytes);
  Manifest manifest;
  about(file.path().native(), [&] { manifest = parse_manifest(json); });
  return manifest;
}

Generations::Generations(const Path& folder) {
  std::error_code error;
  for (const Path& path : contents(folder, error)) {
    const std::string name = path.filename();
    has_manifest |= name == kManifestName;
    const std::optional<std::string> generation = generation_of(name);
    if (!generation) continue;
    auto& kind = name == draft_name(*generation)       ? with_draft
                 : name == tombstone_name(*generation) ? with_tombstone
                                                       : with_shards;
    kind.insert(*generation);
  }
  demand(!error || error == std::errc::no_such_file_or_directory, folder.native(),
         ": cannot list it: ", error.message());
}

void abandon(const Path& folder, const std::string& generation) {
  const Path draft = folder / draft_name(generation);
  if (rename(draft.c_str(), (folder / tombstone_name(generation)).c_str()) != 0 &&
      errno != ENOENT) {
    fail_on(draft, "put it aside");
  }
}

// Without locks another save may commit meanwhile. It has a draft until then and the manifest from
// then on, so the manifest is read last.
void remove_strays(const Path& folder) {
  const Generations found(folder);
  std::set<std::string> strays = found.with_shards;
  std::erase_if(strays, [&](const std::string& g) { return is_present(folder / draft_name(g)); });
  const std::optional<std::string> committed = committed_generation(folder);
  std::erase_if(strays, [&](const std::string& g) {
    return committed ? g == *committed : !found.with_tombstone.contains(g);
  });

  std::error_code ignored;
  for (const Path& path : contents(folder, ignored)) {
    const std::optional<std::string> generation = generation_of(path.filename());
    if (generation && strays.contains(*generation) && path.extension() == ".safetensors") {
      unlink(path.c_str());
    }
  }
  for (const std::string& g : found.with_tombstone) unlink((folder / tombstone_name(g)).c_str());
}

void remove_unfinished_saves(const Path& folder) {
  for (const std::string& generation : Generations(folder).with_draft) abandon(folder, generation);
  remove_strays(folder);
}

}  // namespace shardwise::checkpoint
