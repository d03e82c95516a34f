// Messages over abstract Unix sockets, which have no port and no file. Both ends must belong to the
// same user.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "core/host/descriptor.hpp"

namespace shardwise::shm {

// These return an empty Descriptor if the name is taken, if nobody listens, or if the peer belongs
// to another user.
Descriptor listen_on(const std::string& name);
Descriptor connect_to(const std::string& name);
Descriptor accept_from(const Descriptor& listener);

// Sends a message, with a file descriptor if `file` is one. A peer that has gone is no error here:
// the next receive reports it.
void send_message(const Descriptor& socket, std::span<const std::byte> message, int file = -1);
// Returns whether a message of exactly this size came. Does not wait.
bool receive_message(const Descriptor& socket, std::span<std::byte> message,
                     Descriptor* file = nullptr);

// Waits briefly for a socket that has a message or has been closed, and returns its index. Returns
// -1 after `seconds`, or sooner if a signal arrives.
int wait_for_any(const std::vector<int>& sockets, double seconds);

}  // namespace shardwise::shm
