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

// The program's check, or null. A module has its own copy of this variable, which is never set.
inline std::atomic<const InterruptCheck*> interrupt_check = nullptr;

inline bool is_interrupted() {
  const InterruptCheck* check = interrupt_check;
  return check != nullptr && check->function(check->context) != 0;
}

inline void fail_if_interrupted(std::string_view when) {
  if (is_interrupted()) fail(Status::kPeer, "this rank was interrupted ", when);
}

// Calls `wait(seconds)` with short times until it returns true, and `check` in between, which may
// throw. Returns false if the deadline passes first.
template <class Wait, class Check>
bool wait_in_slices(const Deadline& deadline, const Wait& wait, const Check& check) {
  while (!wait(std::min(timeouts::kInterruptPoll, deadline.seconds_left()))) {
    if (deadline.passed()) return false;
    check();
  }
  return true;
}

// Waits with no deadline for work on another of the library's threads, which gives up by itself on
// an interrupt. This thread still polls the program's check, since a program such as Python notices
// signals only on its main thread.
template <class Wait>
void wait_for_own_thread(const Wait& wait) {
  wait_in_slices(Deadline(HUGE_VAL), wait, is_interrupted);
}

}  // namespace shardwise
