// The program's way to end waits for other ranks, as on Ctrl-C. See sw_set_interrupt.
#pragma once

#include <atomic>
#include <cmath>

#include "core/deadline.hpp"
#include "core/error.hpp"
#include "core/timeouts.hpp"

namespace shardwise {

struct InterruptCheck {
  int (*function)(void*);
  void* context;
};

// A module has a copy of its own, which is never set.
inline std::atomic<const InterruptCheck*> interrupt_check = nullptr;

inline bool is_interrupted() {
  const InterruptCheck* check = interrupt_check;
  return check != nullptr && check->function(check->context) != 0;
}

inline void fail_if_interrupted(std::string_view when) {
  if (is_interrupted()) fail(Status::kPeer, "this rank was interrupted ", when);
}

// Calls `wait(seconds)` until it returns true or the deadline has passed, and `patrol` in between.
template <class Wait, class Patrol>
bool wait_in_slices(const Deadline& deadline, const Wait& wait, const Patrol& patrol) {
  while (!wait(std::min(timeouts::kInterruptPoll, deadline.seconds_left()))) {
    if (deadline.passed()) return false;
    patrol();
  }
  return true;
}

// For work that another thread gives up when it is interrupted. The program may notice signals only
// when this thread asks.
template <class Wait>
void wait_for_own_thread(const Wait& wait) {
  wait_in_slices(Deadline(HUGE_VAL), wait, is_interrupted);
}

}  // namespace shardwise
