#include "core/host/at_exit.hpp"

#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <vector>

#include "core/error.hpp"

namespace shardwise {
namespace {

struct ExitList {
  std::mutex mutex;
  std::vector<AtExit*> waiting;
  std::atomic<pid_t> failing_process = 0;
};

// Never freed: it is used during exit.
ExitList& exit_list() {
  static ExitList& list = *new ExitList;
  return list;
}

void on_process_exit(int status, void* /*context*/) {
  const int final_status = AtExit::run_all(status);
  if (final_status == status) return;
  std::fflush(nullptr);
  _exit(final_status);
}

}  // namespace

AtExit::AtExit(Work work) : work_(std::move(work)) {
  static std::once_flag registered;
  std::call_once(registered, on_exit, on_process_exit, nullptr);
  const std::lock_guard lock(exit_list().mutex);
  exit_list().waiting.push_back(this);
}

AtExit::~AtExit() {
  const std::lock_guard lock(exit_list().mutex);
  std::erase(exit_list().waiting, this);
}

int AtExit::run_all(int status) {
  ExitList& list = exit_list();
  const std::lock_guard lock(list.mutex);
  for (; !list.waiting.empty(); list.waiting.pop_back()) {
    const AtExit& next = *list.waiting.back();
    // A forked child has neither its parent's threads nor its GPU.
    if (!next.origin_.is_inherited()) despite_errors([&] { next.work_(status); });
  }
  return status == 0 && list.failing_process == getpid() ? 1 : status;
}

void AtExit::fail() { exit_list().failing_process = getpid(); }

}  // namespace shardwise
