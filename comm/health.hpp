// What a rank knows of the others, and how it tells them all of a failure. Any thread may use it.
#pragma once

#include <functional>
#include <optional>
#include <utility>

#include "comm/membership.hpp"
#include "core/deadline.hpp"
#include "core/error.hpp"
#include "core/interruption.hpp"

namespace shardwise {

// Why a rank is no longer there.
struct PeerExit {
  static PeerExit left() { return {true, "destroyed its communicator"}; }

  bool is_orderly = false;
  // Can follow "rank 2".
  std::string how = "died or exited";
};

class HealthMonitor {
 public:
  // Throws the first failure of any rank.
  virtual void check() const = 0;
  // Fails every rank, unless one has failed already, and returns the first failure.
  virtual Error fail_all(Status status, const std::string& message) = 0;
  // As far as is known: of other machines, only the ranks that this one talks to.
  virtual std::optional<PeerExit> absence(int rank) = 0;

  double timeout() const { return timeout_; }

  // While it lives, it names the call that is being launched, for a transport that waits in it.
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
  // That name, or null. Only the thread that launches may ask.
  const char* launching() const { return launching_; }

  [[noreturn]] void raise(Status status, const std::string& message) {
    throw fail_all(status, message);
  }
  // `what` says what this rank was waiting in.
  [[noreturn]] void raise_absent(int rank, const PeerExit& gone, const std::string& what) {
    raise(Status::kPeer,
          cat("rank ", rank, " ", gone.how, " while rank ", own_rank_, " waited for it in ", what));
  }
  void raise_if_interrupted(const std::function<std::string()>& what) {
    if (!is_interrupted_()) return;
    raise(Status::kPeer, cat("rank ", own_rank_, " was interrupted while it waited in ", what()));
  }
  // `suspects` are those that it waited for itself, which may in turn be waiting for others.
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
    // Those of them that cannot even be asked.
    std::vector<int> silent = {};
  };

  HealthMonitor(int rank, double timeout) : own_rank_(rank), timeout_(timeout) {}
  ~HealthMonitor() = default;

  virtual Stragglers find_stragglers(const std::vector<int>& suspects) { return {suspects}; }

 private:
  int own_rank_;
  double timeout_;
  const char* launching_ = nullptr;
  // The library's, also when a module asks.
  bool (*is_interrupted_)() = is_interrupted;
};

// For a wait on something that cannot see the peers by itself, such as MPI or NCCL.
class PeerWatch {
 public:
  enum class Leavers : uint8_t { kFail, kHaveDoneTheirPart };
  using Describe = std::function<std::string()>;

  PeerWatch(HealthMonitor& health, Leavers leavers) : health_(health), leavers_(leavers) {}

  // Called now and then. Throws if one of `awaited` is gone.
  void patrol(const std::vector<int>& awaited, const Describe& what) {
    health_.raise_if_interrupted(what);
    for (const int rank : awaited) {
      const std::optional<PeerExit> gone = health_.absence(rank);
      if (!gone || (gone->is_orderly && leavers_ == Leavers::kHaveDoneTheirPart)) continue;
      if (!std::exchange(misses_one_, true)) grace_ = Deadline(kGraceSeconds);
      if (gone->is_orderly || grace_.passed()) health_.raise_absent(rank, *gone, what());
      return;
    }
    misses_one_ = false;
  }

 private:
  // A peer may finish its part and exit a little before ours is done.
  static constexpr double kGraceSeconds = 0.5;

  HealthMonitor& health_;
  Leavers leavers_;
  bool misses_one_ = false;
  Deadline grace_{0};
};

}  // namespace shardwise
