// The transport of a communicator whose ranks are on several machines.
#pragma once

#include "comm/host_transport.hpp"

namespace shardwise::multinode {

// The most bytes that a round moves for each rank: in a host communicator, and in the host
// transport beside a GPU communicator.
constexpr size_t kRoundBytes = size_t{2} << 20;
constexpr size_t kControlRoundBytes = size_t{256} << 10;

// Collective. Returns a transport that uses shared memory within each machine of
// `membership.topology`, and the topology's wire between them.
std::shared_ptr<HostTransport> connect(const Membership& membership,
                                       std::shared_ptr<Kernels> kernels, size_t round_bytes);

}  // namespace shardwise::multinode
