#pragma once

#include <csignal>

#include "launch/spawn.hpp"

namespace shardwise::launch {

// What a keeper gets when the caller of spawn has died.
inline int orphan_signal() { return SIGRTMAX; }

// The whole life of a keeper. `watched` is blocked, and workers get `mask` back.
Outcome keep(const SpawnRequest& request, const sigset_t& watched, const sigset_t& mask);

}  // namespace shardwise::launch
