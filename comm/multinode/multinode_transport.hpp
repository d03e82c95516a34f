#pragma once

#include "comm/host_transport.hpp"

namespace shardwise::multinode {

// What a round moves for each rank: for a host communicator, and for the host side of a GPU's.
constexpr size_t kRoundBytes = size_t{2} << 20;
constexpr size_t kControlRoundBytes = size_t{256} << 10;

// Shared memory within each machine of `membership.site`, and its wire between them. Collective.
std::shared_ptr<HostTransport> connect(const Membership& membership,
                                       std::shared_ptr<Kernels> kernels, size_t round_bytes);

}  // namespace shardwise::multinode
