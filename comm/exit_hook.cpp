#include "comm/exit_hook.hpp"

#include <pthread.h>

#include <atomic>
#include <mutex>
#include <set>

namespace shardwise {
namespace {

struct Register {
  std::mutex mutex;
  std::set<ExitHook*> all;
  std::atomic<bool> has_failed = false;
};

// Never freed: it is used during exit. A forked child does not speak for its parent.
Register& own_register() {
  static Register* own =
      (pthread_atfork(nullptr, nullptr, [] { own = new Register; }), new Register);
  return *own;
}

}  // namespace

ExitHook::ExitHook(std::function<void()> leave, bool needs_mpi)
    : leave_(std::move(leave)), needs_mpi_(needs_mpi) {
  const std::lock_guard lock(own_register().mutex);
  own_register().all.insert(this);
}

ExitHook::~ExitHook() {
  const std::lock_guard lock(own_register().mutex);
  own_register().all.erase(this);
}

void ExitHook::note_failure() { own_register().has_failed = true; }

bool ExitHook::say(bool only_for_mpi) {
  const std::lock_guard lock(own_register().mutex);
  for (ExitHook* exit_hook : own_register().all) {
    if (!only_for_mpi || exit_hook->needs_mpi_) exit_hook->leave_();
  }
  return !own_register().has_failed;
}

}  // namespace shardwise
