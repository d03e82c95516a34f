#include "checkpoint/rotation.hpp"

#include <algorithm>

#include "checkpoint/folder_lock.hpp"

namespace shardwise::checkpoint {
namespace {

namespace fs = std::filesystem;

// How many ids are kept beyond those that rotation needs. They are of checkpoints in other
// folders, or of ones that were saved over or removed by hand.
constexpr size_t kSpareIds = 1024;
// Where there are no locks, a save that has written nothing for so long counts as killed.
constexpr std::chrono::hours kIdleTime(1);

uint64_t id_of(const Path& folder, const std::string& generation) {
  std::error_code ignored;
  return checksum(cat(generation, "/", fs::canonical(folder, ignored).filename().native()));
}

// Returns the other folders in the parent of `folder`, without any links.
std::vector<Path> folders_beside(const Path& folder) {
  std::error_code error;
  std::vector<Path> others = list_folder(parent_of(folder));
  std::erase_if(others, [&](const Path& other) {
    return !fs::is_directory(fs::symlink_status(other, error)) ||
           fs::equivalent(other, folder, error);
  });
  return others;
}

// Whether no file in `folder` has been written for kIdleTime.
bool is_idle(const Path& folder) {
  std::error_code ignored;
  return std::ranges::all_of(list_folder(folder), [&](const Path& file) {
    return file.filename() == kLockName ||
           fs::last_write_time(file, ignored) < fs::file_time_type::clock::now() - kIdleTime;
  });
}

// Removes the unfinished saves in `folder` unless one may be running, and the folder if it is
// empty.
void remove_if_killed(const Path& folder) {
  const Generations found(folder);
  if (found.with_draft.empty() && found.with_tombstone.empty()) return;
  if (const FolderLock lock(folder); lock.is_held() || is_idle(folder)) {
    remove_unfinished_saves(folder);
  }
  rmdir(folder.c_str());
}

}  // namespace

std::vector<uint64_t> Rotation::ids() const {
  const std::lock_guard lock(mutex_);
  return ids_;
}

void Rotation::adopt(const std::vector<uint64_t>& ids) {
  const std::lock_guard lock(mutex_);
  const std::set<uint64_t> known(ids_.begin(), ids_.end());
  for (const uint64_t id : ids) {
    if (!known.contains(id)) ids_.push_back(id);
  }
}

void Rotation::add(const Path& folder, const std::string& generation, size_t keep_last) {
  const uint64_t id = id_of(folder, generation);
  const std::lock_guard lock(mutex_);
  ids_.push_back(id);
  const size_t beyond = ids_.size() - std::min(ids_.size(), keep_last);
  if (beyond > kSpareIds) ids_.erase(ids_.begin());
}

void Rotation::keep_beside(const Path& folder, size_t count) {
  std::vector<std::tuple<int64_t, Path, uint64_t>> own;
  for (const Path& other : folders_beside(folder)) {
    despite_errors([&] {  // What cannot be read is not known to be ours.
      const Manifest manifest = read_manifest(other);
      const uint64_t id = id_of(other, manifest.generation);
      if (std::ranges::count(ids_, id) > 0) own.emplace_back(manifest.time, other, id);
    });
  }
  std::ranges::sort(own);
  own.resize(own.size() - std::min(count, own.size()));
  for (const auto& [time, other, id] : own) remove(other, id);
}

void Rotation::remove(const Path& folder, uint64_t id) {
  {
    const FolderLock lock(folder);
    const std::string generation = read_manifest(folder).generation;
    if (id_of(folder, generation) != id) return;  // Another job has saved over it.
    remove_orphan_shards(folder);
    const Path manifest = folder / kManifestName;
    if (rename(manifest.c_str(), (folder / tombstone_name(generation)).c_str()) != 0) {
      fail_on(manifest, "remove it");
    }
    sync_folder(folder);
    remove_orphan_shards(folder);
  }
  rmdir(folder.c_str());
  const std::lock_guard lock(mutex_);
  std::erase(ids_, id);
}

void remove_killed_saves(const Path& folder) {
  // Errors are expected: for a save that is running, and for a folder of somebody else's.
  for (const Path& other : folders_beside(folder)) despite_errors([&] { remove_if_killed(other); });
}

}  // namespace shardwise::checkpoint
