// Finds the processes that a supervisor has to watch and to stop.
#pragma once

#include <sys/types.h>

#include <optional>
#include <vector>

namespace shardwise::launch {

// Returns this process's children, as far as /proc shows them, and if asked their descendants too.
std::vector<pid_t> find_children(bool with_descendants);

// Returns the processor time of all descendants, with that of the children which they have waited
// for. Returns nothing if /proc shows none.
std::optional<double> processor_seconds_of_descendants();

}  // namespace shardwise::launch
