// The transport of a communicator whose ranks are on several machines.
#pragma once

#include "comm/host_transport.hpp"

namespace shardwise::multinode {

// What the transport carries: a host communicator's data, or only the small calls beside a GPU
// communicator, for which it takes less memory.
enum class Load : uint8_t { kBulk, kControl };

// Collective. Returns a transport that uses shared memory within each machine of
// `membership.topology`, and the topology's wire between them.
std::shared_ptr<HostTransport> connect(const Membership& membership,
                                       std::shared_ptr<Kernels> kernels, Load load);

}  // namespace shardwise::multinode
