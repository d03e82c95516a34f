// A rank's side of preemption: it notes the signals that ask it to stop.
#pragma once

#include <csignal>

namespace shardwise::launch {

// Returns whether this process has got SIGTERM, SIGUSR1 or SIGUSR2 since the first call. From that
// call on, those signals no longer end it, though SIGTERM still ends the processes that it forks.
bool has_stop_signal();

// Calls the handler of `action`, if it has one.
void call_handler(const struct sigaction& action, int signal, siginfo_t* info, void* context);

}  // namespace shardwise::launch
