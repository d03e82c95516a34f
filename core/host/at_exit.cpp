// The process's list of AtExit objects, and the exit handler that runs them.
#include "core/host/at_exit.hpp"

#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <vector>

#include "core/error.hpp"
#include "core/host/fork.hpp"

namespace shardwise {
namespace {

// A forked child starts with an empty list, since it has neither its parent's threads nor its GPU.
struct ExitList {
  std::mutex mutex;
  std::vector<AtExit*> waiting;
  std::atomic<bool> has_failed = false;
};

ExitList& exit_list() { return process_local<ExitList>(); }

void on_process_exit(int status, void* /*context*/) {
  const int final_status = AtExit::run_all(status);
  if (final_status == status) return;
  std::fflush(nullptr);
  _exit(final_status);
}

}  // namespace

AtExit::AtExit(Work work, Turn turn) : work_(std::move(work)) {
  static std::once_flag registered;
  std::call_once(registered, on_exit, on_process_exit, nullptr);
  const std::lock_guard lock(exit_list().mutex);
  std::vector<AtExit*>& waiting = exit_list().waiting;
  waiting.insert(turn == Turn::kLast ? waiting.begin() : waiting.end(), this);
}

AtExit::~AtExit() {
  const std::lock_guard lock(exit_list().mutex);
  std::erase(exit_list().waiting, this);
}

int AtExit::run_all(int status) {
  ExitList& list = exit_list();
  const std::lock_guard lock(list.mutex);
  for (; !list.waiting.empty(); list.waiting.pop_back()) {
    despite_errors([&] { list.waiting.back()->work_(status); });
  }
  return status == 0 && list.has_failed ? 1 : status;
}

void AtExit::fail() { exit_list().has_failed = true; }

}  // namespace shardwise
