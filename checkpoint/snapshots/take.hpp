// Takes a snapshot: each rank writes its shard into a slot of its machine's supervisor.
//
// The ranks leave the call together, so a snapshot is whole before any of them goes on. Across
// machines a thread of each rank then copies its part to the next machine, as a *backup*. A link
// may be too slow for every snapshot, so the ranks agree on which to copy, and the stores keep up
// to three beside the one that is being taken:
//
//  - the latest, which outlives any rank;
//  - the latest that has all its backups, which outlives any one machine;
//  - the one that is being copied.
#pragma once

#include "checkpoint/serializer.hpp"

namespace shardwise::checkpoint {

constexpr const char* kSnapshotCall = "sw_snapshot";

// Returns false, and does nothing, unless one launcher's supervisors hold snapshots for all ranks.
// It may make the manifest's time later. Rank 0's `folder` counts. Collective, and fails on all.
bool take_snapshot(const Mesh& mesh, Serializer& serializer, const Path& folder);

}  // namespace shardwise::checkpoint
