#include "checkpoint/latest.hpp"

#include <sys/stat.h>

#include "checkpoint/archive.hpp"
#include "checkpoint/legacy_set.hpp"

namespace shardwise::checkpoint {
namespace {

constexpr const char* kAdvice =
    ". It may be the latest checkpoint; to go on without it, move its folder away.";

// Returns nothing if `path` is no checkpoint, or only an unfinished one. Throws if it is damaged.
std::optional<Candidate> examine(const Path& path) {
  if (!is_present(path)) return std::nullopt;
  struct stat status {};
  if (stat(path.c_str(), &status) != 0) fail_on(path, "follow the link");
  if (!S_ISDIR(status.st_mode)) return std::nullopt;

  const Generations found(path);
  if (is_present(path / kSetListName)) {
    read_set_members(path);  // A list that cannot be read may be all that is left of a set.
  } else if (!found.has_manifest) {
    for (const std::string& generation : found.with_shards) {
      require_file(
          found.with_draft.contains(generation) || found.with_tombstone.contains(generation),
          path.native(), ": it has shards, but no ", kManifestName);
    }
    return std::nullopt;
  }
  std::error_code ignored;
  return Candidate{.time = Archive(path).manifest().time,
                   .is_no_link = !std::filesystem::is_symlink(path, ignored),
                   .folder = path};
}

// Returns when a checkpoint was written, by the file system's clock. That serves to compare it with
// one whose own time cannot be read.
std::pair<int64_t, int64_t> time_written(const Path& folder) {
  struct stat status {};
  for (const Path& path : {folder / kSetListName, folder / kManifestName, folder}) {
    if (lstat(path.c_str(), &status) == 0) break;
  }
  return {status.st_mtim.tv_sec, status.st_mtim.tv_nsec};
}

}  // namespace

Candidates::Candidates(const Path& parent) {
  if (!is_present(parent)) return;
  std::vector<Path> paths = list_folder(parent);
  std::erase_if(paths, [](const Path& path) {
    return path.filename() == "lost+found" || is_set_member(path);
  });
  paths.push_back(parent);
  for (const Path& path : paths) {
    try {
      if (std::optional<Candidate> found = examine(path)) readable.push_back(std::move(*found));
    } catch (const Error& why) {
      damaged.emplace_back(path, why);
    }
  }
  std::ranges::sort(readable, std::greater());
}

std::optional<Path> find_latest(const Path& parent) {
  const Candidates found(parent);
  const Candidate* latest = found.readable.empty() ? nullptr : &found.readable.front();
  for (const auto& [folder, why] : found.damaged) {
    require_file(latest != nullptr && time_written(folder) < time_written(latest->folder),
                 why.what(), kAdvice);
  }
  if (latest == nullptr) return std::nullopt;
  try {
    Archive(latest->folder).check_sizes();
  } catch (const Error& why) {
    fail(Status::kFile, why.what(), kAdvice);
  }
  return latest->folder;
}

}  // namespace shardwise::checkpoint
