// The workers of one attempt on one machine: forks them, notices when one dies, and stops them.
#pragma once

#include <csignal>
#include <map>
#include <set>

#include "core/deadline.hpp"
#include "launch/attempt.hpp"
#include "launch/report.hpp"

namespace shardwise::launch {

class Workers {
 public:
  // Runs in each worker, as SpawnRequest::body.
  using Body = std::function<int(int local_rank, std::string& result)>;

  // A signal for the workers. If it went to this whole process group, only those outside the group
  // still need it.
  struct Signal {
    int number = 0;
    bool group_has_it = false;
  };

  // `is_alone` says that the job has no other workers than these.
  Workers(int first_rank, bool is_alone) : first_rank_(first_rank), is_alone_(is_alone) {}

  // Forks the next worker, which gets its local rank and its report in the environment.
  void start(const Body& body);
  // Collects the children that have ended, starting with `first`.
  void reap(pid_t first);

  // Returns the first failure. That of a worker which has only lost a peer is a symptom, so it is
  // held back for a while, in case the peer's own comes.
  std::optional<Outcome> failure() const;
  bool is_holding_failure() const { return held_failure_.has_value(); }
  Progress progress() const;
  int count() const { return static_cast<int>(reports_.size()); }
  // Returns the longest of their Report::timeout, or 0 if none of them is watched.
  double timeout() const;
  // Returns whether any has called the library since this was last asked.
  bool take_signs_of_life() const;
  // Local rank 0's result.
  std::string result() const { return reports_.at(0).read(); }

  // Whether all have returned or exited. Those that have returned sleep at the end barrier.
  bool have_returned() const;
  // Lets them leave that barrier, local rank 0 after the others and only if `first_may_leave`.
  // Returns whether all have exited.
  bool release(bool first_may_leave);

  void send(Signal signal) const;
  // Begins to stop all children with `signal`, and to kill them after `grace` seconds. A later call
  // can only bring the kill forward.
  void stop(Signal signal, double grace);
  // Goes on with that, and returns whether it is done.
  bool have_stopped();

 private:
  // A pipe on which workers sleep until every process has closed its end for writing.
  class ExitGate {
   public:
    ExitGate();
    void open() { write_end_ = {}; }
    void wait() const;

   private:
    Descriptor read_end_;
    Descriptor write_end_;
  };

  int run(const Body& body, int local);
  bool reap_one(pid_t which);
  bool all_wait_at_gates() const;
  void log_kill() const;

  int first_rank_;
  bool is_alone_;
  Stopwatch age_;
  // The end barrier. The second gate is local rank 0's, and the first that of the other workers.
  std::array<ExitGate, 2> gates_;
  std::vector<Report> reports_;
  // The local rank of each worker that has not been collected.
  std::map<pid_t, int> running_;

  std::optional<Outcome> failure_;
  std::optional<Outcome> held_failure_;
  Deadline hold_until_{0};

  Signal stop_signal_;
  double grace_ = 0;
  Deadline kill_at_{0};
  std::set<pid_t> asked_;
  // Set once the children have been killed.
  std::optional<Deadline> give_up_at_;
};

}  // namespace shardwise::launch
