// Finds the checkpoint to resume from.
#pragma once

#include "checkpoint/folder.hpp"

namespace shardwise::checkpoint {

// The one that was saved last, among `parent` itself and the folders in it. It throws if that one
// is not whole, or if one that cannot be read might be later.
std::optional<Path> find_latest(const Path& parent);

}  // namespace shardwise::checkpoint
