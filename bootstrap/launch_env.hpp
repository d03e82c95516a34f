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

  // Rank and size. A process that no launcher started is alone.
  std::pair<int, int> place() const;
  std::optional<int> local_rank() const;
  std::optional<int> local_size() const;
  bool may_span_machines(int size) const;

  // The same for all processes of the job, and for no others on this machine.
  std::string job() const;
  // What its processes on all machines know it by, besides the master. It may be empty.
  std::string run_name() const;
  std::optional<net::Endpoint> master() const;
  // Throws if Slurm's first machine, which `master` has assumed, cannot be the master.
  void check_master() const;
  // MASTER_ADDR, for ranks that meet in another way and need only a route.
  std::optional<net::Endpoint> hint() const;
  // Whether torchrun itself listens there.
  bool has_store() const;

 private:
  void check_nesting(int size) const;

  Kind kind_ = Kind::kVariables;
};

// The first name in a list such as "gpu[03-07,11],cpu1".
std::string first_slurm_host(std::string_view list);

}  // namespace shardwise::bootstrap
