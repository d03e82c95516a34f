#include "launch/stop_signals.hpp"

#include <pthread.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <mutex>

namespace shardwise::launch {
namespace {

constexpr std::array kStopSignals = {SIGTERM, SIGUSR1, SIGUSR2};

std::atomic<bool> is_listening = false;
std::atomic<bool> has_signal = false;
// The program's own actions, whose handlers still run.
std::array<struct sigaction, kStopSignals.size()> program_actions{};

void note_stop_signal(int signal, siginfo_t* info, void* context) {
  has_signal = true;
  const size_t index = std::ranges::find(kStopSignals, signal) - kStopSignals.begin();
  call_handler(program_actions[index], signal, info, context);
}

bool is_noted(int signal) {
  struct sigaction current {};
  sigaction(signal, nullptr, &current);
  return current.sa_sigaction == note_stop_signal;
}

// A pool ends its forked workers with SIGTERM, and would wait for good if they only noted it. They
// go on noting the other two, which a batch system may send to all processes of a job.
void stop_listening_in_child() {
  if (!is_listening.exchange(false)) return;
  has_signal = false;
  if (is_noted(SIGTERM)) sigaction(SIGTERM, program_actions.data(), nullptr);
}

}  // namespace

bool has_stop_signal() {
  if (is_listening.exchange(true)) return has_signal;
  static std::once_flag registered;
  std::call_once(registered, pthread_atfork, nullptr, nullptr, stop_listening_in_child);
  struct sigaction noting {};
  noting.sa_sigaction = note_stop_signal;
  noting.sa_flags = SA_RESTART | SA_SIGINFO;
  for (size_t i = 0; i < kStopSignals.size(); ++i) {
    if (is_noted(kStopSignals[i])) continue;
    sigaction(kStopSignals[i], nullptr, &program_actions[i]);
    sigaction(kStopSignals[i], &noting, nullptr);
  }
  return has_signal;
}

void call_handler(const struct sigaction& action, int signal, siginfo_t* info, void* context) {
  if (action.sa_handler == SIG_DFL || action.sa_handler == SIG_IGN) return;
  if ((action.sa_flags & SA_SIGINFO) != 0) return action.sa_sigaction(signal, info, context);
  action.sa_handler(signal);
}

}  // namespace shardwise::launch
