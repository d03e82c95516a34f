// The process-wide registry of exit hooks.
#include "comm/exit_hook.hpp"

#include <pthread.h>

#include <atomic>
#include <mutex>
#include <set>

namespace shardwise {
namespace {

struct Registry {
  std::mutex mutex;
  std::set<ExitHook*> all;
  std::atomic<bool> has_failed = false;
};

// The registry is never freed, since it is used during exit. A forked child gets an empty one, so
// that it does not leave its parent's communicators.
Registry& registry() {
  static Registry* own = new Registry;
  [[maybe_unused]] static const int once =
      pthread_atfork(nullptr, nullptr, [] { own = new Registry; });
  return *own;
}

}  // namespace

ExitHook::ExitHook(std::function<void()> leave, bool needs_mpi)
    : leave_(std::move(leave)), needs_mpi_(needs_mpi) {
  const std::lock_guard lock(registry().mutex);
  registry().all.insert(this);
}

ExitHook::~ExitHook() {
  const std::lock_guard lock(registry().mutex);
  registry().all.erase(this);
}

void ExitHook::note_failure() { registry().has_failed = true; }

bool ExitHook::say(bool only_for_mpi) {
  const std::lock_guard lock(registry().mutex);
  for (ExitHook* exit_hook : registry().all) {
    if (!only_for_mpi || exit_hook->needs_mpi_) exit_hook->leave_();
  }
  return !registry().has_failed;
}

}  // namespace shardwise
