// The process-wide registry of exit hooks.
#include "comm/exit_hook.hpp"

#include <atomic>
#include <mutex>
#include <set>

#include "core/host/fork.hpp"

namespace shardwise {
namespace {

struct Registry {
  std::mutex mutex;
  std::set<ExitHook*> all;
  std::atomic<bool> has_failed = false;
};

// A forked child gets an empty registry, so that it does not leave its parent's communicators.
Registry& registry() { return process_local<Registry>(); }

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

bool ExitHook::run_all(bool only_for_mpi) {
  const std::lock_guard lock(registry().mutex);
  for (ExitHook* exit_hook : registry().all) {
    if (!only_for_mpi || exit_hook->needs_mpi_) exit_hook->leave_();
  }
  return !registry().has_failed;
}

}  // namespace shardwise
