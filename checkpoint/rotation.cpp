#include "checkpoint/rotation.hpp"

#include <algorithm>

#include "checkpoint/folder_lock.hpp"

namespace shardwise::checkpoint {
namespace {

namespace fs = std::filesystem;

// How many marks are kept beyond those that rotation needs. They are of checkpoints in other
// folders, or of ones that were saved over or removed by hand.
constexpr size_t kSpareMarks = 1024;
// Where there are no locks, a save that has written nothing for so long counts as killed.
constexpr std::chrono::hours kIdleTime(1);

uint64_t mark_of(const Path& folder, const std::string& generation) {
  std::error_code ignored;
  const std::string text = cat(generation, "/", fs::canonical(folder, ignored).filename().native());
  return checksum(std::as_bytes(std::span(text)));
}

// Links are not followed.
std::vector<Path> folders_beside(const Path& folder) {
  std::error_code error;
  std::vector<Path> others = contents(parent_of(folder), error);
  demand(!error, parent_of(folder).native(), ": cannot list it: ", error.message());
  std::erase_if(others, [&](const Path& other) {
    return !fs::is_directory(fs::symlink_status(other, error)) ||
           fs::equivalent(other, folder, error);
  });
  return others;
}

bool is_idle(const Path& folder) {
  std::error_code ignored;
  return std::ranges::all_of(contents(folder, ignored), [&](const Path& file) {
    return file.filename() == kLockName ||
           fs::last_write_time(file, ignored) < fs::file_time_type::clock::now() - kIdleTime;
  });
}

void remove_if_killed(const Path& folder) {
  const Generations found(folder);
  if (found.with_draft.empty() && found.with_tombstone.empty()) return;
  if (const FolderLock lock(folder); lock.is_real() || is_idle(folder)) {
    remove_unfinished_saves(folder);
  }
  rmdir(folder.c_str());
}

}  // namespace

void Rotation::adopt(const std::vector<uint64_t>& marks) {
  const std::set<uint64_t> known(marks_.begin(), marks_.end());
  for (const uint64_t mark : marks) {
    if (!known.contains(mark)) marks_.push_back(mark);
  }
}

void Rotation::add(const Path& folder, const std::string& generation, size_t keep_last) {
  marks_.push_back(mark_of(folder, generation));
  const size_t beyond = marks_.size() - std::min(marks_.size(), keep_last);
  if (beyond > kSpareMarks) marks_.erase(marks_.begin());
}

void Rotation::keep_beside(const Path& folder, size_t count) {
  std::vector<std::tuple<int64_t, Path, uint64_t>> own;
  for (const Path& other : folders_beside(folder)) {
    despite_errors([&] {  // What cannot be read is not known to be ours.
      const Manifest manifest = read_manifest(other);
      const uint64_t mark = mark_of(other, manifest.generation);
      if (std::ranges::count(marks_, mark) > 0) own.emplace_back(manifest.time, other, mark);
    });
  }
  std::ranges::sort(own);
  own.resize(own.size() - std::min(count, own.size()));
  for (const auto& [time, other, mark] : own) remove(other, mark);
}

void Rotation::remove(const Path& folder, uint64_t mark) {
  {
    const FolderLock lock(folder);
    const std::string generation = read_manifest(folder).generation;
    if (mark_of(folder, generation) != mark) return;  // Another job has saved over it.
    remove_strays(folder);
    const Path manifest = folder / kManifestName;
    if (rename(manifest.c_str(), (folder / tombstone_name(generation)).c_str()) != 0) {
      fail_on(manifest, "remove it");
    }
    sync_folder(folder);
    remove_strays(folder);
  }
  rmdir(folder.c_str());
  std::erase(marks_, mark);
}

void remove_killed_saves(const Path& folder) {
  // It throws for a save that is running, and for a folder of somebody else's.
  for (const Path& other : folders_beside(folder)) despite_errors([&] { remove_if_killed(other); });
}

}  // namespace shardwise::checkpoint
