// Finds the processes that a supervisor has to watch and to stop.
#pragma once

#include <sys/types.h>

#include <optional>
#include <vector>

namespace shardwise::launch {

// Returns this process's children, as far as /proc shows them, and if asked their descendants too.
std::vector<pid_t> find_children(bool with_descendants);

// What processes have used so far, with the children that they have waited for.
struct Usage {
  double processor_seconds = 0;
  double bytes_read = 0;
};

// Returns that of all descendants, or nothing if /proc shows none.
std::optional<Usage> usage_of_descendants();

}  // namespace shardwise::launch
