// Writes the ranks' shards to a folder, and commits them as one checkpoint, atomically.
#pragma once

#include "checkpoint/rotation.hpp"
#include "comm/communicator.hpp"

namespace shardwise::checkpoint {

constexpr const char* kSaveCall = "sw_checkpoint_save";

// The shards of a checkpoint that one rank writes.
struct OwnShards {
  // How many the checkpoint has in all.
  size_t total;
  std::vector<size_t> indices;
  std::function<FileChecksum(size_t index, File file)> write;
};

// Writes a checkpoint so that, whenever it stops, the folder holds the old checkpoint or the new
// one. Unless `keep_last` is 0, it then removes older checkpoints. Collective, and fails on all
// ranks.
//
// The files of a save have its random *generation* in their names, so they never replace those of
// the old checkpoint. The manifest has a fixed name, and says which generation counts.
//
//  1. Rank 0 locks the folder, cancels unfinished saves, and creates an empty *draft* manifest.
//  2. Each rank checks that it sees the draft, and so shares the folder. It then writes and syncs
//     its shards.
//  3. The ranks exchange the sizes and checksums of their shards.
//  4. Rank 0 writes the manifest into the draft, syncs the draft and the folder, and renames the
//     draft over the old manifest. That rename is the commit. It then syncs the folder again.
//  5. Rank 0 removes the shards of all other generations.
//
// A crash before the rename leaves the old checkpoint whole, and the next save removes the rest.
// Where there are no locks, a rival save renames our draft in its step 1, so that our step 4 fails.
void write_checkpoint(Communicator& comm, const Path& folder, Manifest& manifest,
                      const OwnShards& shards, size_t keep_last, Rotation& rotation);

}  // namespace shardwise::checkpoint
