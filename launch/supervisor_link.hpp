// Connects the supervisors of a job on several machines. Each talks to that of machine 0, which
// passes on the first failure and ends the end barrier.
#pragma once

#include <mutex>
#include <set>

#include "launch/spawn.hpp"
#include "net/service.hpp"

namespace shardwise::launch {

class SupervisorLink {
 public:
  // Collective. Agrees on the ranks' numbers. `check_joining` is called during the wait, and may
  // throw to give up. This leaves no thread running, so that the supervisor can fork.
  SupervisorLink(const SpawnRequest& request, std::function<void()> check_joining);

  int first_rank() const { return first_rank_; }
  int ranks() const { return ranks_; }
  // A name that tells the workers of this run from those of others. It is empty on one machine.
  const std::string& run_name() const { return run_name_; }

  // Connects to the other supervisors. What one of them says or does then raises SIGCHLD, which
  // wakes this supervisor to ask the questions below.
  void start();
  // Returns the first failure of any machine.
  std::optional<Outcome> failure();
  // Says that this machine's workers are done, and returns whether all machines' are.
  bool is_past_barrier();
  // Whether local rank 0 may exit. On machine 0 it is rank 0, which outlasts the other machines.
  bool may_leave();

  // Tells the other machines of a failure here.
  void report(const Outcome& failure);
  // Whether the machines that this one talks to know of a failure, or are gone. If this supervisor
  // exited sooner, a slow one might see only that, and report it as the cause.
  bool is_failure_known();

 private:
  void on_frame(int machine, const net::Frame& frame);
  void on_lost(int machine, const std::string& reason);
  void spread(const Outcome& failure);
  void arrive(int machine);

  int machine_;
  int machines_;
  // The machines that this one talks to: all others for machine 0, and else machine 0.
  std::vector<int> peers_;
  int first_rank_ = 0;
  int ranks_;
  std::string run_name_;
  net::Service::Options options_;

  std::mutex mutex_;
  std::optional<Outcome> failure_;
  bool has_arrived_ = false;
  bool is_released_ = false;
  // The machines that have sent a failure, which each does on learning of one, or are gone.
  std::set<int> stopped_;
  // On machine 0: the machines that have reached the end barrier, and those that are gone.
  std::set<int> arrived_;
  std::set<int> gone_;
  // Last, so that it closes before what its callbacks use is destroyed.
  std::optional<net::Service> service_;
};

}  // namespace shardwise::launch
