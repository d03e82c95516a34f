// The keepers of a job on several machines. Each talks to that of machine 0, which passes on the
// first failure and ends the barrier.
#pragma once

#include <mutex>
#include <set>

#include "launch/spawn.hpp"
#include "net/network.hpp"

namespace shardwise::launch {

class SupervisorLink {
 public:
  // Collective. `patrol` may throw to give up. It leaves no thread, so that the keeper can fork.
  SupervisorLink(const SpawnRequest& request, std::function<void()> patrol);
  ~SupervisorLink() { network_.reset(); }

  int first_rank() const { return first_rank_; }
  int ranks() const { return ranks_; }
  // Tells the workers of this run from those of others. Empty on one machine.
  const std::string& run_name() const { return run_name_; }

  // `wake` is called, on another thread, when what follows has changed.
  void start(std::function<void()> wake);
  std::optional<Outcome> failure();
  // Says that this machine's workers are done, and returns whether all machines' are.
  bool is_past_barrier();
  // Whether this machine's local rank 0 would not leave before any rank that it should outlast.
  bool may_leave();

  void report(const Outcome& failure);
  // Whether the machines that we talk to know of a failure, or are gone. If we left before, a slow
  // one might see only that, and blame us.
  bool is_failure_known();

 private:
  void receive(int machine, const net::Frame& frame);
  void lose(int machine, const std::string& how);
  void spread(const Outcome& failure);
  void arrive(int machine);

  int machine_;
  int machines_;
  int first_rank_ = 0;
  int ranks_;
  std::string run_name_;
  net::Network::Plan plan_;
  std::unique_ptr<net::Network> network_;

  std::mutex mutex_;
  std::optional<Outcome> failure_;
  bool has_arrived_ = false;
  bool is_released_ = false;
  // Those that have sent a failure, which each does on learning of one, or are gone.
  std::set<int> stopped_;
  // On machine 0.
  std::set<int> arrived_;
  std::set<int> gone_;
};

}  // namespace shardwise::launch
