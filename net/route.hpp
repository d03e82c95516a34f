// Chooses among several addresses: those of a host's name, and those of this machine.
#pragma once

#include <span>

#include "net/address.hpp"

namespace shardwise::net {

// Returns the address of `host_port` to connect to. If it has several, that is the first at which
// something answers. Returns nothing if the name is not known, or not yet.
std::optional<Address> reachable_address(const HostPort& host_port);

// Returns the address that rank 0 must bind, so that the others find it at `master`.
Address master_address(const HostPort& master);

// Returns the address, with no port, at which other machines can reach this one. A "view" is the
// address at which a rank finds the master's machine, or a local address if it finds none.
// `own_view` is this rank's, and `views` are those of all ranks.
Address outward_address(const Address& own_view, std::span<const Address> views);

// Returns the name of this machine's interface that has `address`, or "lo" if none has.
std::string interface_of(const Address& address);
// Whether `address` is the first of its family on its interface.
bool is_first_of_its_interface(const Address& address);

}  // namespace shardwise::net
