// Finds the checkpoint to resume from.
#pragma once

#include "checkpoint/folder.hpp"

namespace shardwise::checkpoint {

// Returns the checkpoint that was saved last, among `parent` itself and the folders in it. Throws
// if that one is not whole, or if one that cannot be read might be later.
std::optional<Path> find_latest(const Path& parent);

}  // namespace shardwise::checkpoint
