// What the launcher that started this process has put in its environment.
#pragma once

#include "net/address.hpp"

namespace shardwise::bootstrap {

// Each method reads what it needs, so that a variable of no concern cannot be an error.
class LaunchEnv {
 public:
  // kVariables is torchrun, `shardwise run`, a user's own script, or nothing at all.
  enum class Kind : uint8_t { kVariables, kOpenMpi, kMpich, kSlurm };

  LaunchEnv();

  Kind kind() const { return kind_; }
  bool is_mpirun() const { return kind_ == Kind::kOpenMpi || kind_ == Kind::kMpich; }

  // A process that no launcher started is rank 0 of 1.
  std::pair<int, int> rank_and_size() const;
  std::optional<int> local_rank() const;
  std::optional<int> local_size() const;
  bool may_span_machines(int size) const;

  // Returns a name that all processes of the job share, and no others on this machine.
  std::string job() const;
  // Returns what tells this job from others with the same master, on any machine. It may be empty.
  std::string run_name() const;
  std::optional<net::HostPort> master() const;
  // Throws if Slurm's first machine, which `master` has assumed, cannot be the master.
  void check_master() const;
  // Returns MASTER_ADDR, for ranks that meet in another way and need only a route.
  std::optional<net::HostPort> master_hint() const;
  // Whether torchrun serves a store at the master's address.
  bool has_store() const;

 private:
  void check_nesting(int size) const;

  Kind kind_ = Kind::kVariables;
};

// Returns the first name in a list such as "gpu[03-07,11],cpu1".
std::string first_slurm_host(std::string_view list);

}  // namespace shardwise::bootstrap
