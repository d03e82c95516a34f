// Work that must be done before the process ends, for an object that the program has not destroyed.
#pragma once

#include <functional>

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

  // Runs each that exists, the latest first, at most once. For a process that will end by _exit.
  static void run_all(int status);

 private:
  Work work_;
};

}  // namespace shardwise
