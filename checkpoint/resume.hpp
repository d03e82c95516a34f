// Finds the state that a job goes on from, among its snapshots and the checkpoints in a folder.
#pragma once

#include "checkpoint/file.hpp"
#include "comm/communicator.hpp"

namespace shardwise::checkpoint {

struct Resumable {
  // Nothing if the job is to start anew.
  std::optional<Path> path;
  // On rank 0, a line for each state that was passed over.
  std::string warnings;
};

// Returns the latest state that is whole. The ranks divide its files among them, and check them.
// Throws if there is none, but there are signs that there has been one. Collective, and fails on
// all ranks, also if `get_folder` does. Rank 0's folder counts.
Resumable find_resumable(Communicator& all, const char* call,
                         const std::function<Path()>& get_folder);

}  // namespace shardwise::checkpoint
