#pragma once

#include <sys/types.h>

#include <vector>

namespace shardwise::launch {

// This process's children, as far as /proc shows them, and if asked their descendants too.
std::vector<pid_t> find_children(bool with_descendants);

}  // namespace shardwise::launch
