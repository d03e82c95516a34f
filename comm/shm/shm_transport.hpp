// The transport between the processes of one machine, over shared memory.
#pragma once

#include "comm/host_transport.hpp"
#include "core/host/host_device.hpp"

namespace shardwise::shm {

// Makes the transport. Collective.
std::shared_ptr<HostTransport> connect(const Membership& membership,
                                       std::shared_ptr<ThreadPool> pool);

}  // namespace shardwise::shm
