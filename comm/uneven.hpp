// The collectives that have a count for each rank, in terms of the other calls.
//
// Where every rank knows all counts, each rank's part is a collective of its own, so it takes the
// transport's two levels and arithmetic. The others are an exchange, in which each receiver
// compares its count with the sender's.
#pragma once

#include "comm/call_group.hpp"

namespace shardwise::uneven {

// A buffer's part for each rank.
using Parts = std::vector<Buffer>;
using Calls = std::vector<CallGroup::Call>;

Calls all_to_all(const Parts& send, const Parts& recv, int rank);
Calls all_gather(const void* send, const Parts& recv, int rank);
// `sum` gives the operation and its scale.
Calls reduce_scatter(const Parts& send, void* recv, const Signature& sum, int rank);
// The parts are empty except on the root.
Calls gather(ConstBuffer send, const Parts& recv, int root);
Calls scatter(const Parts& send, Buffer recv, int root);

}  // namespace shardwise::uneven
