// Lets a process leave all its communicators without destroying them.
//
// A process may be done with its job and yet live on: in MPI_Finalize, or at the end barrier of
// sw_spawn. Whatever it has not destroyed must then tell its peers, or they would wait for it.
#pragma once

#include <functional>

namespace shardwise {

class ExitHook {
 public:
  // Registers `leave` for as long as this object lives.
  ExitHook(std::function<void()> leave, bool needs_mpi);
  ~ExitHook();
  ExitHook(const ExitHook&) = delete;

  // Runs the hooks of this process: all, or those that cannot go on without MPI. Returns false if a
  // communicator of this process has ever failed, in which case its peers may be stuck.
  static bool run_all(bool only_for_mpi);
  static void note_failure();

 private:
  std::function<void()> leave_;
  bool needs_mpi_;
};

}  // namespace shardwise
