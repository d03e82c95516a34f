// Forks the workers of a job, and waits for them.
//
// The caller forks one process, the keeper, which forks the workers. With one thread and no other
// children it sees who ends first. It also adopts whatever the workers start, and outlives a killed
// caller just long enough to kill all of that.
#pragma once

#include <functional>

#include "core/error.hpp"
#include "net/address.hpp"

namespace shardwise::launch {

struct SpawnRequest {
  // Returns 0 and its result, or an exit status and a message.
  std::function<int(int local_rank, std::string& result)> body;
  int workers = 1;
  int machines = 1;
  int machine = 0;
  std::optional<net::Endpoint> master;
  double timeout = 0;
  double grace = 0;
};

struct Outcome {
  Status status{};
  // As a shell would give it.
  int exit_status = 0;
  std::string message;
  // Local rank 0's result, or the failed function's whole message.
  std::string bytes;
};

Outcome spawn(const SpawnRequest& request);

// Tells this process's keeper, if it has one, that a failure here may only follow another's.
void report_lost_peer() noexcept;

}  // namespace shardwise::launch
