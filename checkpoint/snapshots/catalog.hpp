// Works out which snapshots there are from the parts that the stores list, and names each by a
// path. No I/O is done here.
#pragma once

#include <algorithm>

#include "checkpoint/file.hpp"
#include "launch/snapshot_protocol.hpp"

namespace shardwise::checkpoint {

// Names the series of the snapshots for a folder, which is absolute or empty.
uint64_t series_of(const Path& folder);

// What the path of a snapshot says.
struct SnapshotPath {
  // Whether `path` is meant as one. No checkpoint is saved under such a path, since it is a URL.
  static bool has_scheme(const Path& path);
  // Throws kFile unless `path` is what `format` gives for a whole snapshot.
  static SnapshotPath parse(const Path& path);
  Path format() const;

  uint64_t series = 0;
  int64_t time = 0;
  // As HeldSnapshot::holders.
  std::vector<int> holders;
};

// A snapshot of which the stores have at least one part.
struct HeldSnapshot {
  static constexpr int kNowhere = -1;

  bool is_whole() const { return std::ranges::count(holders, kNowhere) == 0; }
  // The path by which any rank of this attempt opens it, if it is whole.
  Path path() const;

  Path folder;
  int64_t time = 0;
  // For each part, the machine on which it was taken if that has it, or else one with a backup.
  std::vector<int> holders;
  // Whether each part is on two machines.
  bool is_backed_up = false;
  // As PartInfo's.
  bool follows_backed_up = false;
};

// Returns the snapshots that `parts` belong to, the latest first.
std::vector<HeldSnapshot> assemble_snapshots(const std::vector<launch::ListedPart>& parts);

}  // namespace shardwise::checkpoint
