// Forks the workers of a job, and waits for them.
//
// The caller forks one process, the supervisor, which forks the workers. With no other children it
// sees who ends first. It also adopts whatever the workers start, and outlives a
// killed caller just long enough to kill all of that.
#pragma once

#include <functional>

#include "core/error.hpp"
#include "net/address.hpp"

namespace shardwise::launch {

struct SpawnRequest {
  // What each worker runs. It returns 0 and sets its result, or an exit status and sets a message.
  std::function<int(int local_rank, std::string& result)> body = nullptr;
  int workers = 1;
  int machines = 1;
  int machine = 0;
  std::optional<net::HostPort> master;
  double timeout = 0;
  double grace = 0;
  int max_restarts = 0;
  // The fewest machines that the job goes on with.
  int min_machines = 1;
  // Writes the latest snapshots to their folders. It runs as a job with one rank on each machine.
  std::function<void()> write_snapshots = nullptr;
};

// How a job has ended.
struct Outcome {
  Status status{};
  // The status that a shell would report.
  int exit_status = 1;
  std::string message = {};
  // Local rank 0's result, or the failed function's whole message.
  std::string bytes = {};
};

Outcome spawn(const SpawnRequest& request);

}  // namespace shardwise::launch
