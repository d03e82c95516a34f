#include "core/host/at_exit.hpp"

#include <cstdlib>
#include <mutex>
#include <vector>

#include "core/error.hpp"
#include "core/host/fork.hpp"

namespace shardwise {
namespace {

struct ExitList {
  std::mutex mutex;
  std::vector<AtExit*> waiting;
  Origin origin;
};

// Never freed: it is used during exit.
ExitList& exit_list() {
  static ExitList& list = *new ExitList;
  return list;
}

}  // namespace

AtExit::AtExit(Work work) : work_(std::move(work)) {
  static std::once_flag registered;
  std::call_once(
      registered, on_exit, [](int status, void*) { run_all(status); }, nullptr);
  const std::lock_guard lock(exit_list().mutex);
  exit_list().waiting.push_back(this);
}

AtExit::~AtExit() {
  const std::lock_guard lock(exit_list().mutex);
  std::erase(exit_list().waiting, this);
}

void AtExit::run_all(int status) {
  ExitList& list = exit_list();
  if (list.origin.is_inherited()) return;  // A forked child cannot use its parent's GPU.
  const std::lock_guard lock(list.mutex);
  for (; !list.waiting.empty(); list.waiting.pop_back()) {
    despite_errors([&] { list.waiting.back()->work_(status); });
  }
}

}  // namespace shardwise
