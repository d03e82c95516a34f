// Finds the processes that a supervisor has to stop.
#pragma once

#include <sys/types.h>

#include <vector>

namespace shardwise::launch {

// Returns this process's children, as far as /proc shows them, and if asked their descendants too.
std::vector<pid_t> find_children(bool with_descendants);

}  // namespace shardwise::launch
