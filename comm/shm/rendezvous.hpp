// How the ranks of one machine find each other, and come to share a segment.
#pragma once

#include "comm/membership.hpp"
#include "comm/shm/segment.hpp"

namespace shardwise::shm {

// Returns a segment of `bytes` zeros that all ranks share, once every rank holds its lock on it.
// Errors call the ranks by their numbers in `job_ranks`, unless that is empty.
Segment rendezvous(const Membership& membership, const std::vector<int>& job_ranks, size_t bytes);

// Throws if this machine forbids something that a rendezvous needs.
void check_support();

}  // namespace shardwise::shm
