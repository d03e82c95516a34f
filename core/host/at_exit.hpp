// Work that must be done before the process ends, for an object that the program has not destroyed.
#pragma once

#include <functional>

#include "core/host/fork.hpp"

namespace shardwise {

// The C library runs its exit handlers from the latest to the earliest. So one that is made after
// CUDA's initialization runs while CUDA is still there.
class AtExit {
 public:
  // It gets the exit status. What it throws is ignored.
  using Work = std::function<void(int status)>;

  explicit AtExit(Work work);
  ~AtExit();
  AtExit(const AtExit&) = delete;

  // Runs each that this process has made, the latest first, at most once, and returns the status
  // to end with. For a process that will end by _exit.
  static int run_all(int status);
  // Turns this process's status of 0 into 1, for a loss that the program was never told of.
  static void fail();

 private:
  Work work_;
  Origin origin_;
};

}  // namespace shardwise
