// Which of several addresses to use: those of a host's name, and those of this machine.
#pragma once

#include <span>

#include "net/address.hpp"

namespace shardwise::net {

// The address of `endpoint` to connect to. If it has several, the first at which something answers.
// Absent if the name is not known, or not yet.
std::optional<Address> reachable_address(const Endpoint& endpoint);

// What rank 0 binds so that the others find it at `master`.
Address master_address(const Endpoint& master);

// This machine's address for the others, with no port. `own_view` is where it finds a machine that
// all can reach, and `views` are where all ranks do. Each is a local address if there is none.
Address outward_address(const Address& own_view, std::span<const Address> views);

// The name of the interface that has one of this machine's addresses; for a local one, loopback.
std::string interface_of(const Address& address);

std::string host_name();

}  // namespace shardwise::net
