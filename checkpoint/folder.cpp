#include "checkpoint/folder.hpp"

#include <fcntl.h>
#include <fnmatch.h>
#include <sys/file.h>

#include <algorithm>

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

std::vector<Path> contents(const Path& folder, std::error_code& error) {
  std::vector<Path> paths;
  for (fs::directory_iterator next(folder, error), end; next != end; next.increment(error)) {
    paths.push_back(next->path());
  }
  return paths;
}

// Oldest first. A link to a checkpoint is not one.
std::vector<Path> checkpoints_in(const Path& parent, bool skips_damaged) {
  std::error_code error;
  const std::vector<Path> folders = contents(parent, error);
  demand(!error || error == std::errc::no_such_file_or_directory, parent.native(),
         ": cannot list it: ", error.message());
  std::vector<std::pair<int64_t, Path>> found;
  for (const Path& folder : folders) {
    if (fs::is_symlink(folder, error) || !has_manifest(folder)) continue;
    try {
      found.emplace_back(read_manifest(folder).time, folder);
    } catch (const Error&) {
      if (!skips_damaged) throw;
    }
  }
  std::sort(found.begin(), found.end());
  std::vector<Path> paths(found.size());
  std::transform(found.begin(), found.end(), paths.begin(), [](const auto& f) { return f.second; });
  return paths;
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
  // Any other failure means that the file system has no locks.
  demand(flock(folder_.get(), LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK, folder.native(),
         ": another save is writing to it");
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
  const std::vector<Path> all = checkpoints_in(parent, false);
  return all.empty() ? std::nullopt : std::optional(all.back());
}

void keep_last(const Path& folder, size_t count) {
  std::error_code ignored;
  std::vector<Path> others =
      checkpoints_in(parent_of(fs::absolute(folder, ignored).lexically_normal()), true);
  std::erase_if(others, [&](const Path& other) { return fs::equivalent(other, folder, ignored); });
  for (size_t i = 0; count <= others.size() - i; ++i) remove_checkpoint(others[i]);
}

}  // namespace shardwise::checkpoint
