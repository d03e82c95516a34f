// Finds the snapshots that the job's supervisors hold, and reads one as a checkpoint's files.
#pragma once

#include "checkpoint/manifest.hpp"
#include "launch/snapshot_client.hpp"

namespace shardwise::checkpoint {

// Returns a client for the job's stores whose waits can be interrupted, or null if there are none.
std::shared_ptr<launch::SnapshotClient> connect_to_stores(double timeout);

// Names the series of the snapshots for a folder, which is absolute or empty.
uint64_t series_of(const Path& folder);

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

// Returns the snapshots of all series, the latest first.
std::vector<HeldSnapshot> list_snapshots(launch::SnapshotClient& stores);

class SnapshotReader {
 public:
  // What errors call a snapshot.
  static constexpr const char* kName = "the snapshot";

  // Whether it is a HeldSnapshot::path. No checkpoint is saved under one, since it is a URL.
  static bool is_its_path(const Path& path);
  explicit SnapshotReader(const Path& path);

  const std::vector<int>& holders() const { return holders_; }
  Manifest read_manifest() const;
  File open_shard(size_t rank) const;

 private:
  launch::SnapshotClient::OpenPart open_part(size_t rank) const;

  std::shared_ptr<launch::SnapshotClient> stores_;
  uint64_t series_ = 0;
  int64_t time_ = 0;
  std::vector<int> holders_;
};

}  // namespace shardwise::checkpoint
