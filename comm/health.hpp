// Failure detection: how a rank that waits learns that it should stop waiting.
//
// A wait for other ranks ends in an error in one of four ways:
//
//   1. Another rank has failed. The first failure is stored where all ranks find it (`fail_all`),
//      and every later call throws that same error (`check`).
//   2. A peer that the wait needs is gone (`PeerExit`). On one machine, its lock on the shared
//      memory has been released (shm/group.cpp). Across machines, its socket has closed
//      (multinode/control_plane.hpp).
//   3. The timeout has passed. The error names the ranks that are late (`raise_timeout`).
//   4. The program was interrupted, as by Ctrl-C.
//
// The last three are found by polling, only once a wait has lasted a while, so a healthy job pays
// nothing for them. Each then becomes the first kind for all other ranks. A failure is permanent.
// The intervals, and which layer gives up first, are in core/timeouts.hpp.
#pragma once

#include <functional>
#include <optional>
#include <utility>

#include "comm/membership.hpp"
#include "comm/pass_log.hpp"
#include "core/deadline.hpp"
#include "core/error.hpp"
#include "core/interruption.hpp"
#include "core/timeouts.hpp"

namespace shardwise {

// How a rank has gone: in order, by destroying its communicator, or by dying.
struct PeerExit {
  static PeerExit left() { return {true, "destroyed its communicator"}; }

  bool is_orderly = false;
  // A phrase that can follow "rank 2" in an error.
  std::string how = "died or exited";
};

inline std::string describe_abort(int rank) {
  return cat("rank ", rank, " aborted the communicator");
}

// Knows which ranks of a communicator are gone, and holds its first failure. Any thread may use it.
class HealthMonitor {
 public:
  // Throws the first failure of any rank.
  virtual void check() const = 0;
  // Fails every rank, unless one has failed already, and returns the first failure.
  virtual Error fail_all(Status status, const std::string& message) = 0;
  // Returns how `rank` has gone, if it is known to have. Of the ranks on other machines, only those
  // that this rank talks to are known.
  virtual std::optional<PeerExit> exit_of(int rank) = 0;

  // This rank's PassLog, and whether another's has a further pass from before `position`. The
  // second may ask the other machines.
  virtual PassLog& passes() = 0;
  virtual bool has_missed_pass(uint64_t position) = 0;

  double timeout() const { return timeout_; }

  // Names the call that is being launched, for as long as this object lives. A transport that has
  // to wait during the launch puts that name in its errors.
  class Launch {
   public:
    Launch(HealthMonitor& health, const std::string& call)
        : health_(health), outer_(std::exchange(health.launching_, call.c_str())) {}
    ~Launch() { health_.launching_ = outer_; }
    Launch(const Launch&) = delete;
    Launch& operator=(const Launch&) = delete;

   private:
    HealthMonitor& health_;
    const char* outer_;
  };
  // The name of the call that is being launched, or null. Only the launching thread may ask.
  const char* launching() const { return launching_; }

  // Fails every rank with the exception that this thread is handling. It never throws.
  void fail_all_with_current_exception() {
    despite_errors([this] {
      const Error error = as_error(std::current_exception());
      fail_all(Status::kSystem, cat("on rank ", own_rank_, ", ", error.what()));
    });
  }

  // The `raise` functions fail every rank, and throw the first failure.
  [[noreturn]] void raise(Status status, const std::string& message) {
    throw fail_all(status, message);
  }
  // Reports that `rank` has gone while this rank waited for it in the call named `what`.
  [[noreturn]] void raise_peer_exit(int rank, const PeerExit& gone, const std::string& what) {
    raise(Status::kPeer,
          cat("rank ", rank, " ", gone.how, " while rank ", own_rank_, " waited for it in ", what));
  }
  void raise_if_interrupted(const std::function<std::string()>& what) {
    if (!is_interrupted_()) return;
    raise(Status::kPeer, cat("rank ", own_rank_, " was interrupted while it waited in ", what()));
  }
  // Reports a timeout. `suspects` are the ranks that this rank waited for, which may in turn be
  // waiting for others.
  [[noreturn]] void raise_timeout(const std::vector<int>& suspects, const std::string& what) {
    const Stragglers found = find_stragglers(suspects);
    raise(Status::kTimeout,
          cat(found.late.empty() ? "the transfer did not finish"
                                 : cat(name_ranks(found.late), " did not arrive"),
              " within ", timeout_, " s while rank ", own_rank_, " waited in ", what, ". ",
              found.silent.empty()
                  ? cat("If it is only slow, raise ", name_timeout(timeout_), ".")
                  : cat("There is no answer from ", name_ranks(found.silent),
                        ": the process is stopped, or the link to its machine is cut.")));
  }

 protected:
  struct Stragglers {
    std::vector<int> late;
    // The late ranks that do not even answer a question.
    std::vector<int> silent = {};
  };

  HealthMonitor(int rank, double timeout) : own_rank_(rank), timeout_(timeout) {}
  ~HealthMonitor() = default;

  // Finds the ranks that hold the job up, given those that this rank waited for.
  virtual Stragglers find_stragglers(const std::vector<int>& suspects) { return {suspects}; }

 private:
  int own_rank_;
  double timeout_;
  const char* launching_ = nullptr;
  // Points at the library's function, because a module's own copy of it never sees an interrupt.
  bool (*is_interrupted_)() = is_interrupted;
};

// Notices lost peers during a wait for something that cannot notice them itself, such as MPI or
// NCCL.
class PeerWatch {
 public:
  // Whether a peer that has left in order is an error, or may have finished its part first.
  enum class Leavers : uint8_t { kFail, kHaveDoneTheirPart };
  using Describe = std::function<std::string()>;

  PeerWatch(HealthMonitor& health, Leavers leavers) : health_(health), leavers_(leavers) {}

  // Throws if one of the ranks in `awaited` is gone. The waiting loop calls it at each poll. A
  // death counts only after a grace period, since the peer may have done its part before it exited.
  void check(const std::vector<int>& awaited, const Describe& what) {
    health_.raise_if_interrupted(what);
    for (const int rank : awaited) {
      const std::optional<PeerExit> gone = health_.exit_of(rank);
      if (!gone || (gone->is_orderly && leavers_ == Leavers::kHaveDoneTheirPart)) continue;
      if (!std::exchange(is_in_grace_, true)) grace_ = Deadline(timeouts::kPeerExitGrace);
      if (gone->is_orderly || grace_.passed()) health_.raise_peer_exit(rank, *gone, what());
      return;
    }
    is_in_grace_ = false;
  }

 private:
  HealthMonitor& health_;
  Leavers leavers_;
  bool is_in_grace_ = false;
  Deadline grace_{0};
};

}  // namespace shardwise
