// A process may be done with its job and yet live on: in MPI_Finalize, or at the end barrier of
// sw_spawn. Whatever it has not destroyed must then tell its peers, or they would wait for it.
#pragma once

#include <functional>

namespace shardwise {

class ExitHook {
 public:
  ExitHook(std::function<void()> leave, bool needs_mpi);
  ~ExitHook();
  ExitHook(const ExitHook&) = delete;

  // For all of this process, or for those that cannot go on without MPI. Returns false if
  // any has ever failed, so that its peers may be stuck.
  static bool say(bool only_for_mpi);
  static void note_failure();

 private:
  std::function<void()> leave_;
  bool needs_mpi_;
};

}  // namespace shardwise
