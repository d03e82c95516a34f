// Rotation: removes old checkpoints, but only those that a line of training can prove to be its
// own.
//
// A *line of training* is a run and all the runs that resume from it. A checkpoint's *id* is a
// checksum of its generation and of its folder's name, so a copy under another name has another id.
// A save with keep_last adds its id to the engine's list. That list goes into every manifest, and
// passes to the engine that resumes from it.
//
// To rotate, rank 0 reads the manifest of each folder beside the new checkpoint, takes those whose
// ids are in the list, orders them by time, and removes the oldest. It removes one under that
// folder's lock, by first renaming the manifest to a tombstone and syncing the folder. So a crash
// leaves either a whole checkpoint, or shards that the next rotation knows to be worthless.
#pragma once

#include <mutex>

#include "checkpoint/folder.hpp"

namespace shardwise::checkpoint {

class Rotation {
 public:
  // Any thread may call this, also during a save.
  std::vector<uint64_t> ids() const;
  // Adds the ids of a checkpoint that the training resumes from.
  void adopt(const std::vector<uint64_t>& ids);
  // Adds the id of a save to `folder`, which must exist.
  void add(const Path& folder, const std::string& generation, size_t keep_last);

  // Removes all but the latest `count` of our checkpoints beside `folder`.
  void keep_beside(const Path& folder, size_t count);

 private:
  void remove(const Path& folder, uint64_t id);

  // Held to change `ids_`, and by other threads to read them.
  mutable std::mutex mutex_;
  // Oldest first.
  std::vector<uint64_t> ids_;
};

// Removes what killed saves have left in the folders beside `folder`.
void remove_killed_saves(const Path& folder);

}  // namespace shardwise::checkpoint
