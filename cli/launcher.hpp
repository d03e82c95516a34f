#pragma once

#include <string>
#include <vector>

namespace shardwise::cli {

// Runs `ranks` copies of a command with torchrun's variables set, and returns an exit status: 0, or
// that of the first to fail, which also stops the others.
int launch(int ranks, std::vector<std::string> command);

}  // namespace shardwise::cli
