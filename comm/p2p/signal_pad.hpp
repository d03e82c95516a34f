// The data structures of the p2p kernels: the signal pad that each rank's GPU shares with its
// peers, the flags that it shares with its host, and a kernel's view of the communicator.
#pragma once

#include "comm/transport.hpp"

namespace shardwise::p2p {

// The most blocks of a p2p kernel. They are few, so that a backward pass keeps most of the GPU.
constexpr int kMaxBlocks = 32;
// The most blocks of one send or receive.
constexpr int kMaxBlocksPerSide = 8;

// Barriers on different channels are independent. A collective's pair with the peers' collectives,
// and a send's with its receiver's.
enum class Channel : uint8_t { kCollective, kSend, kReceive };
constexpr int kChannels = 3;

// Where a rank has its data, in addresses that are valid for the peer that is told.
struct Location {
  // Whether peers can read the rank's own buffers. If not, the data is in its staging buffer.
  bool is_direct;
  const std::byte* input;
  const std::byte* result;
};

// What one block writes to a peer at a barrier.
struct Signal {
  // The barrier's number in the lower half, and the call's fingerprint in the upper.
  uint64_t flag;
  Location location;
};

// The start of a rank's first shared allocation. The rest of that is its staging buffer.
struct alignas(4096) SignalPad {
  // The last index is the peer that writes the signal. Barriers alternate between two sets, because
  // a peer can be at most one barrier ahead.
  Signal signals[kChannels][kMaxBlocks][2][kMaxP2pRanks];
  // The barriers so far with each peer, and whether any has failed. Only this GPU uses them. They
  // are not kept on the host, so that a graph can be replayed.
  uint32_t barrier_counts[kChannels][kMaxBlocks][kMaxP2pRanks];
  uint32_t has_failed;
  // Set by each peer once it has unmapped this rank's memory.
  uint8_t has_left[kMaxP2pRanks];
};

constexpr size_t kBlockStagingBytes =
    (kGpuStagingBytes - sizeof(SignalPad)) / kMaxBlocks / 4096 * 4096;

// Why a kernel has given up on a peer.
enum class Fault : uint32_t { kNone, kMismatch, kTimeout };

// The flags between a rank's host and its kernels, in pinned host memory.
struct HostFlags {
  // Set by the host, to make the kernels return.
  uint32_t is_aborted;
  // Set by a kernel: its Fault with each peer.
  uint32_t faults[kMaxP2pRanks];
};

// The communicator as a kernel sees it.
struct DeviceComm {
  SignalPad* pads[kMaxP2pRanks] = {};
  int rank;
  int size;
  int max_blocks = 0;
  // The most blocks for the sends to one peer, and how many staging buffers lie between two peers'.
  int blocks_per_side = 0;
  int staging_per_peer = 0;
  HostFlags* host_flags = nullptr;
  uint64_t timeout_nanoseconds = 0;

  SW_HOST_DEVICE std::byte* staging(int owner, unsigned block) const {
    return reinterpret_cast<std::byte*>(pads[owner] + 1) + block * kBlockStagingBytes;
  }
};

}  // namespace shardwise::p2p
