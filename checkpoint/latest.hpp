// Finds the checkpoint to resume from.
#pragma once

#include "checkpoint/folder.hpp"

namespace shardwise::checkpoint {

// A checkpoint that may be the latest. The greatest one is.
struct Candidate {
  int64_t time;
  // Of a link and the folder that it leads to, the folder counts.
  bool is_no_link;
  Path folder;

  auto operator<=>(const Candidate&) const = default;
};

// The checkpoints among `parent` itself and the folders in it.
struct Candidates {
  explicit Candidates(const Path& parent);

  // Those whose manifests can be read, the latest first.
  std::vector<Candidate> readable;
  std::vector<std::pair<Path, Error>> damaged;
};

// Returns the checkpoint that was saved last, among `parent` itself and the folders in it. Throws
// if that one is not whole, or if one that cannot be read might be later.
std::optional<Path> find_latest(const Path& parent);

}  // namespace shardwise::checkpoint
