// From a caller's options and the environment to a place in a job.
#pragma once

#include "bootstrap/rendezvous.hpp"
#include "core/device.hpp"

namespace shardwise::bootstrap {

// As sw_comm_options.
struct JoinRequest {
  DeviceKind device = DeviceKind::kHost;
  int rank = -1;
  int size = -1;
  std::optional<std::string> job;
  double timeout = 0;
  std::optional<net::Endpoint> master;
  std::optional<int> mpi_comm;
  std::unique_ptr<Store> store;
  std::shared_ptr<Wire> wire;
  // Whether the wire is also for ranks that could share memory.
  bool wire_is_for_all = false;
  // Runs once the rank knows its place on its machine, while the others can still hear of an error.
  std::function<void(int local_rank, int local_size)> open_device;
};

// Collective, if the ranks may be on several machines.
Membership join(JoinRequest request);

// SHARDWISE_TIMEOUT, or the default, unless `given` is above 0.
double choose_timeout(double given);

// Tests set this to have processes count as being on different machines.
inline int pretended_machine = 0;

}  // namespace shardwise::bootstrap
