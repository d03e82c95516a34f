// Decides whether UCX carries a job's host data between machines, and connects it if so.
#pragma once

#include "bootstrap/rendezvous.hpp"
#include "comm/multinode/topology.hpp"

namespace shardwise::bootstrap {

// Returns UCX's version. Throws kUnavailable if its module cannot be loaded.
std::string ucx_version();

// Throws kUnavailable if the environment keeps a job from using UCX unless it asks for it.
void check_ucx_is_allowed();

// Collective. Returns a wire over UCX, if it starts on all ranks and reaches all machines. If it
// does not, that is an error when `is_required`, and otherwise this returns null and logs the
// reason.
//
// `topology` needs only its machines and its host. A rank that cannot take part in the job at all
// passes its `failure`, which all ranks then throw.
std::shared_ptr<Wire> connect_ucx(Rendezvous& rendezvous, const Membership& member,
                                  const multinode::Topology& topology, bool is_required,
                                  FailureNote failure);

}  // namespace shardwise::bootstrap
