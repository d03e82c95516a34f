#include "comm/farewell.hpp"

#include <pthread.h>

#include <atomic>
#include <mutex>
#include <set>

namespace shardwise {
namespace {

struct Register {
  std::mutex mutex;
  std::set<Farewell*> all;
  std::atomic<bool> has_failed = false;
};

// Never freed: it is used during exit. A forked child does not speak for its parent.
Register& own_register() {
  static Register* own =
      (pthread_atfork(nullptr, nullptr, [] { own = new Register; }), new Register);
  return *own;
}

}  // namespace

Farewell::Farewell(std::function<void()> leave, bool needs_mpi)
    : leave_(std::move(leave)), needs_mpi_(needs_mpi) {
  const std::lock_guard lock(own_register().mutex);
  own_register().all.insert(this);
}

Farewell::~Farewell() {
  const std::lock_guard lock(own_register().mutex);
  own_register().all.erase(this);
}

void Farewell::note_failure() { own_register().has_failed = true; }

bool Farewell::say(bool only_for_mpi) {
  const std::lock_guard lock(own_register().mutex);
  for (Farewell* farewell : own_register().all) {
    if (!only_for_mpi || farewell->needs_mpi_) farewell->leave_();
  }
  return !own_register().has_failed;
}

}  // namespace shardwise
