#include "checkpoint/folder.hpp"

#include <fcntl.h>
#include <fnmatch.h>
#include <sys/file.h>

#include <algorithm>

#include "checkpoint/json.hpp"

namespace shardwise::checkpoint {
namespace {

namespace fs = std::filesystem;

std::string repeated(const char* pattern, int times) {
  std::string all;
  for (int i = 0; i < times; ++i) all += pattern;
  return all;
}

bool has_generation(const std::string& name) {
  const std::string tag = repeated("[0-9a-f]", 16);
  const std::string number = repeated("[0-9]", 5);
  const std::string shard = cat("shard-", number, "-of-", number, "-", tag, ".safetensors");
  return fnmatch(shard.c_str(), name.c_str(), 0) == 0 ||
         fnmatch(draft_name(tag).c_str(), name.c_str(), 0) == 0;
}

struct Survey {
  // Oldest first.
  std::vector<std::pair<int64_t, Path>> whole;
  std::vector<std::pair<Path, Error>> damaged;
  std::vector<Path> without_manifest;
};

// A link to a checkpoint is not one.
Survey survey(const Path& parent) {
  std::error_code error;
  const std::vector<Path> folders = contents(parent, error);
  demand(!error || error == std::errc::no_such_file_or_directory, parent.native(),
         ": cannot list it: ", error.message());
  Survey found;
  for (const Path& folder : folders) {
    if (!fs::is_directory(fs::symlink_status(folder, error))) continue;
    try {
      found.whole.emplace_back(read_manifest(folder).time, folder);
    } catch (const Error& why) {
      if (has_manifest(folder)) {
        found.damaged.emplace_back(folder, why);
      } else {
        found.without_manifest.push_back(folder);
      }
    }
  }
  std::sort(found.whole.begin(), found.whole.end());
  return found;
}

// The PyTorch package saves a checkpoint for each optimizer, in folders that this file lists.
constexpr const char* kSetName = "optimizers.json";

void add_sets(Survey& found) {
  for (const Path& folder : found.without_manifest) {
    const Path list = folder / kSetName;
    if (std::error_code ignored; !fs::exists(list, ignored)) continue;
    try {
      const std::string text = File::open(list, File::Links::kRefuse).read_all(kMaxJsonBytes);
      Path first;
      about(list.native(), [&] {
        as_file_errors([&] { first = parse_tree(text).at("folders").at(0).get<std::string>(); });
      });
      found.whole.emplace_back(read_manifest(folder / first.filename()).time, folder);
    } catch (const Error& why) {
      found.damaged.emplace_back(folder, why);
    }
  }
  std::sort(found.whole.begin(), found.whole.end());
}

// Only a lock tells a save that was killed from one that is running.
void remove_if_abandoned(const Path& folder) {
  std::error_code ignored;
  const std::vector<Path> files = contents(folder, ignored);
  if (std::none_of(files.begin(), files.end(),
                   [](const Path& p) { return has_generation(p.filename()); }))
    return;
  try {
    const FolderLock lock(folder);
    if (!lock.is_real() || !lacks_manifest(folder)) return;
    remove_strays(folder, "none");
    rmdir(folder.c_str());
  } catch (const Error&) {
    // It is running.
  }
}

// The manifest goes first, so that a crash leaves no checkpoint that lacks a shard.
void remove_checkpoint(const Path& folder) {
  const FolderLock lock(folder);
  const Path manifest = folder / kManifestName;
  if (unlink(manifest.c_str()) != 0) fail_on(manifest, "remove it");
  sync_folder(folder);
  remove_strays(folder, "none");
  rmdir(folder.c_str());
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

bool is_own_name(const std::string& name) { return name == kManifestName || has_generation(name); }

// A tensor's own name has no slash, and is not empty.
std::string tensor_key(const std::string& tensor, const std::string& param) {
  return cat(tensor, "/", param);
}

std::string blob_key(const std::string& name, bool per_rank) {
  return cat(per_rank ? "/rank-blob/" : "/blob/", name);
}

bool has_manifest(const Path& folder) {
  std::error_code ignored;
  return fs::exists(fs::symlink_status(folder / kManifestName, ignored));
}

bool lacks_manifest(const Path& folder) {
  std::error_code ignored;
  return fs::symlink_status(folder / kManifestName, ignored).type() == fs::file_type::not_found;
}

Manifest read_manifest(const Path& folder) {
  const File file = File::open(folder / kManifestName, File::Links::kRefuse);
  const std::string json = file.read_all(kMaxJsonBytes);
  Manifest manifest;
  about(file.path().native(), [&] { manifest = parse_manifest(json); });
  return manifest;
}

FolderLock::FolderLock(const Path& folder)
    : folder_(open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC)) {
  if (!folder_) fail_on(folder, "open it");
  is_real_ = flock(folder_.get(), LOCK_EX | LOCK_NB) == 0;
  demand(is_real_ || errno != EWOULDBLOCK, folder.native(), ": another save is writing to it");
}

// Closing would not be enough, if the process has forked since.
FolderLock::~FolderLock() { flock(folder_.get(), LOCK_UN); }

void remove_strays(const Path& folder, const std::string& generation) {
  std::error_code ignored;
  for (const Path& path : contents(folder, ignored)) {
    const std::string name = path.filename();
    if (has_generation(name) && name.find(generation) == name.npos) unlink(path.c_str());
  }
}

std::optional<Path> find_latest(const Path& parent) {
  Survey found = survey(parent);
  add_sets(found);
  const auto written = [](const Path& folder) {
    std::error_code ignored;
    return fs::last_write_time(folder / (has_manifest(folder) ? kManifestName : kSetName), ignored);
  };
  for (const auto& [folder, why] : found.damaged) {
    demand(!found.whole.empty() && written(folder) < written(found.whole.back().second), why.what(),
           ". It may be the latest checkpoint; to go on without it, move its folder away.");
  }
  return found.whole.empty() ? std::nullopt : std::optional(found.whole.back().second);
}

void keep_last(const Path& folder, size_t count) {
  Survey found = survey(parent_of(folder));
  std::error_code ignored;
  std::erase_if(found.whole,
                [&](const auto& other) { return fs::equivalent(other.second, folder, ignored); });
  for (size_t i = 0; count <= found.whole.size() - i; ++i) remove_checkpoint(found.whole[i].second);
  for (const Path& other : found.without_manifest) remove_if_abandoned(other);
}

}  // namespace shardwise::checkpoint
