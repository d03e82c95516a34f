#pragma once

#include "comm/host_transport.hpp"
#include "core/host/host_device.hpp"

namespace shardwise::shm {

// Shared memory between the processes of one machine. Collective.
std::shared_ptr<HostTransport> connect(const Membership& membership,
                                       std::shared_ptr<ThreadPool> pool);

}  // namespace shardwise::shm
