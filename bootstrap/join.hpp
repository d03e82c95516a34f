// Turns a caller's options and the launcher's variables into a place in a job.
#pragma once

#include "bootstrap/rendezvous.hpp"
#include "core/device.hpp"

namespace shardwise::bootstrap {

// The fields have the meanings of those in sw_comm_options.
struct JoinRequest {
  DeviceKind device = DeviceKind::kHost;
  int rank = -1;
  int size = -1;
  std::optional<std::string> job;
  double timeout = 0;
  std::optional<net::HostPort> master;
  std::optional<int> mpi_comm;
  std::unique_ptr<Store> store;
  std::shared_ptr<Wire> wire;
  // Whether the wire is also for ranks that could share memory.
  bool wire_is_for_all = false;
  // Runs once the rank knows its place on its machine, while the others can still hear of an error.
  std::function<void(int local_rank, int local_size)> open_device;
};

// Returns this process's place in its job. It is collective if the ranks may be on several
// machines.
Membership join(JoinRequest request);

// Returns `given` if it is above 0, and else SHARDWISE_TIMEOUT or the default.
double choose_timeout(double given);

}  // namespace shardwise::bootstrap
