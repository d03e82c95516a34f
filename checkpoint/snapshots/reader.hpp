// Finds the snapshots that the job's supervisors hold, and reads one as a checkpoint's files.
#pragma once

#include "checkpoint/manifest.hpp"
#include "checkpoint/snapshots/catalog.hpp"
#include "launch/snapshot_client.hpp"

namespace shardwise::checkpoint {

// Returns a client for the job's stores whose waits can be interrupted, or null if there are none.
std::shared_ptr<launch::SnapshotClient> connect_to_stores(double timeout);

// Returns the snapshots of all series in all stores, the latest first.
inline std::vector<HeldSnapshot> list_snapshots(launch::SnapshotClient& stores) {
  return assemble_snapshots(stores.list());
}

class SnapshotReader {
 public:
  // What errors call a snapshot.
  static constexpr const char* kName = "the snapshot";

  explicit SnapshotReader(const Path& path);

  const std::vector<int>& holders() const { return path_.holders; }
  Manifest read_manifest() const;
  File open_shard(size_t rank) const;

 private:
  launch::SnapshotClient::OpenPart open_part(size_t rank) const;

  std::shared_ptr<launch::SnapshotClient> stores_;
  SnapshotPath path_;
};

}  // namespace shardwise::checkpoint
