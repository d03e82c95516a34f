// The entry point of the supervisor's process.
#pragma once

#include <csignal>

#include "launch/spawn.hpp"

namespace shardwise::launch {

// The signal that a supervisor gets when the caller of spawn has died.
inline int orphan_signal() { return SIGRTMAX; }

// Forks the workers and supervises them until the job has ended. The signals in `watched` are
// blocked already, and `mask` is the signal mask that the workers get.
Outcome supervise(const SpawnRequest& request, const sigset_t& watched, const sigset_t& mask);

}  // namespace shardwise::launch
