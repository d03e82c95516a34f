// The kernels that move data between GPUs. They are launched on the current one.
#pragma once

#include "comm/p2p/pad.hpp"

namespace shardwise::p2p {

// One for each peer.
struct Offers {
  Offer to[kMaxP2pRanks];
};

// Holds back `stream` until every rank has reached the same point, with the same fingerprint.
void fence(const Team& team, uint32_t fingerprint, Stream stream);

// Whether the ranks each sum a slice and then gather the sums, rather than each summing all.
bool takes_two_shots(const Signature& call);
void collective(const Team& team, const Collective& call, uint32_t fingerprint,
                const Offers& offers, Stream stream);

// Between different ranks.
void exchange(const Team& team, const Exchange& exchange, const Offer& offer, Stream stream);

}  // namespace shardwise::p2p
