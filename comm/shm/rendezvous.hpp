#pragma once

#include "comm/membership.hpp"
#include "comm/shm/segment.hpp"

namespace shardwise::shm {

// Brings the ranks of a job together round a segment of `bytes` zeros. When it returns, every rank
// has claimed its place in it. Errors call the ranks by their `names`, if they have any.
Segment rendezvous(const Membership& membership, const std::vector<int>& names, size_t bytes);

// Throws if this machine forbids something that a rendezvous needs.
void check_support();

}  // namespace shardwise::shm
