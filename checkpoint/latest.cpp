#include "checkpoint/latest.hpp"

#include <fnmatch.h>
#include <sys/stat.h>

#include "checkpoint/json.hpp"

namespace shardwise::checkpoint {
namespace {

// The PyTorch package saves a checkpoint for each optimizer, in folders that this file lists.
constexpr const char* kSetName = "optimizers.json";
constexpr const char* kSetMember = "optimizer-[0-9]*-????????????????????????????????";
constexpr const char* kAdvice =
    ". It may be the latest checkpoint; to go on without it, move its folder away.";

struct Candidate {
  int64_t time;
  // Of a link and the folder that it leads to, the folder counts.
  bool is_no_link;
  Path folder;
  // The folder itself, or those of a set.
  std::vector<Path> parts;

  auto operator<=>(const Candidate&) const = default;
};

std::vector<Path> members_of_set(const Path& folder) {
  const Path list = folder / kSetName;
  const std::string text = File::open(list, File::Links::kRefuse).read_all(kMaxJsonBytes);
  std::vector<Path> members;
  about(list.native(), [&] {
    as_file_errors([&] {
      const Json root = parse_tree(text);
      for (const Json& name : root.at("folders")) {
        members.push_back(folder / Path(name.get<std::string>()).filename());
      }
      demand(!members.empty(), "it lists no folders");
    });
  });
  return members;
}

// Nothing if it is no checkpoint, or only an unfinished one. It throws for one that is damaged.
std::optional<Candidate> examine(const Path& path) {
  if (!is_present(path)) return std::nullopt;
  struct stat status {};
  if (stat(path.c_str(), &status) != 0) fail_on(path, "follow the link");
  if (!S_ISDIR(status.st_mode)) return std::nullopt;

  std::vector<Path> parts = {path};
  const Generations found(path);
  if (is_present(path / kSetName)) {
    parts = members_of_set(path);
  } else if (!found.has_manifest) {
    for (const std::string& generation : found.with_shards) {
      demand(found.with_draft.contains(generation) || found.with_tombstone.contains(generation),
             path.native(), ": it has shards, but no ", kManifestName);
    }
    return std::nullopt;
  }
  std::error_code ignored;
  return Candidate{read_manifest(parts[0]).time, !std::filesystem::is_symlink(path, ignored), path,
                   parts};
}

// By the file system's clock, for comparing with a checkpoint whose own time cannot be read.
std::pair<int64_t, int64_t> time_written(const Path& folder) {
  struct stat status {};
  for (const Path& path : {folder / kSetName, folder / kManifestName, folder}) {
    if (lstat(path.c_str(), &status) == 0) break;
  }
  return {status.st_mtim.tv_sec, status.st_mtim.tv_nsec};
}

void check_shards(const Path& folder) {
  const Manifest manifest = read_manifest(folder);
  for (size_t rank = 0; rank < manifest.seals.size(); ++rank) {
    const Path path = folder / shard_name(manifest.generation, rank, manifest.seals.size());
    demand(File::open(path, File::Links::kRefuse).size() == manifest.seals[rank].file_bytes,
           path.native(), ": it has another size than was saved");
  }
}

}  // namespace

std::optional<Path> find_latest(const Path& parent) {
  if (!is_present(parent)) return std::nullopt;
  std::error_code error;
  std::vector<Path> paths = contents(parent, error);
  demand(!error, parent.native(), ": cannot list it: ", error.message());
  std::erase_if(paths, [](const Path& path) {
    return path.filename() == "lost+found" || fnmatch(kSetMember, path.filename().c_str(), 0) == 0;
  });
  paths.push_back(parent);

  std::optional<Candidate> latest;
  std::vector<std::pair<Path, Error>> damaged;
  for (const Path& path : paths) {
    try {
      latest = std::max(latest, examine(path));
    } catch (const Error& why) {
      damaged.emplace_back(path, why);
    }
  }
  for (const auto& [folder, why] : damaged) {
    demand(latest && time_written(folder) < time_written(latest->folder), why.what(), kAdvice);
  }
  if (!latest) return std::nullopt;
  try {
    for (const Path& part : latest->parts) check_shards(part);
  } catch (const Error& why) {
    fail(Status::kFile, why.what(), kAdvice);
  }
  return latest->folder;
}

}  // namespace shardwise::checkpoint
