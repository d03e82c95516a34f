#include "checkpoint/snapshots/catalog.hpp"

#include <map>
#include <sstream>

#include "checkpoint/tensor_file.hpp"

namespace shardwise::checkpoint {
namespace {

// A path goes on with the series, the time and the holders, each after a slash.
constexpr std::string_view kScheme = "snapshot:/";

}  // namespace

uint64_t series_of(const Path& folder) {
  return checksum((folder / "").lexically_normal().native());
}

bool SnapshotPath::has_scheme(const Path& path) { return path.native().starts_with(kScheme); }

SnapshotPath SnapshotPath::parse(const Path& path) {
  SnapshotPath parsed;
  std::istringstream fields(path.native().substr(kScheme.size()));
  char slash = 0;
  fields >> slash >> parsed.series >> slash >> parsed.time;
  for (int holder = 0; fields >> slash >> holder;) parsed.holders.push_back(holder);
  require_file(!parsed.holders.empty() && parsed.format().native() == path.native(), path.native(),
               ": it is not the path of a snapshot");
  return parsed;
}

Path SnapshotPath::format() const {
  return cat(kScheme, "/", series, "/", time, "/", joined(holders, "/"));
}

Path HeldSnapshot::path() const {
  return SnapshotPath{.series = series_of(folder), .time = time, .holders = holders}.format();
}

std::vector<HeldSnapshot> assemble_snapshots(const std::vector<launch::ListedPart>& parts) {
  struct Found {
    HeldSnapshot snapshot;
    std::vector<int> copies;
  };
  // Parts that disagree about how many there are cannot make up one snapshot.
  std::map<std::tuple<int64_t, uint64_t, int64_t>, Found, std::greater<>> by_time;
  for (const auto& [part, folder, machine] : parts) {
    const int64_t rank = part.name.rank;
    auto& [snapshot, copies] = by_time[{part.name.time, part.name.series, part.ranks}];
    snapshot.folder = folder;
    snapshot.time = part.name.time;
    snapshot.follows_backed_up = part.follows_backed_up != 0;
    snapshot.holders.resize(part.ranks, HeldSnapshot::kNowhere);
    copies.resize(part.ranks);
    if (copies[rank]++ == 0 || part.is_backup == 0) snapshot.holders[rank] = machine;
    snapshot.is_backed_up = std::ranges::min(copies) >= 2;
  }
  std::vector<HeldSnapshot> snapshots;
  snapshots.reserve(by_time.size());
  for (auto& [key, found] : by_time) snapshots.push_back(std::move(found.snapshot));
  return snapshots;
}

}  // namespace shardwise::checkpoint
