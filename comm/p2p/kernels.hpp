// Launches the kernels that move data between GPUs, on the current GPU.
#pragma once

#include "comm/p2p/signal_pad.hpp"

namespace shardwise::p2p {

// Where this rank's data is, as each peer addresses it.
struct Locations {
  Location to[kMaxP2pRanks];
};

// Holds back `stream` until every rank has reached the same point, with the same fingerprint.
void fence(const DeviceComm& comm, uint32_t fingerprint, Stream stream);

// Whether the ranks each sum a slice and then gather the sums, rather than each summing all.
bool takes_two_shots(const Signature& call);
void collective(const DeviceComm& comm, const Collective& call, uint32_t fingerprint,
                const Locations& locations, Stream stream);

struct LocatedTransfer {
  Transfer transfer;
  // The receiver's address of a send's buffer, or null if that must be staged.
  const std::byte* as_peer_sees = nullptr;
};

// Runs sends and receives together. None of them is with this rank itself.
void exchange(const DeviceComm& comm, std::span<const LocatedTransfer> transfers, Stream stream);

}  // namespace shardwise::p2p
