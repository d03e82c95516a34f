// What each rank shows its peers on its GPU, and what a kernel knows of the ranks.
#pragma once

#include "comm/transport.hpp"

namespace shardwise::p2p {

// Few, so that a backward pass keeps most of the GPU.
constexpr int kMaxBlocks = 32;

// Block b of one rank meets only block b of others: in collectives, or as a sender and a receiver.
enum class Channel : uint8_t { kCollective, kSend, kReceive };
constexpr int kChannels = 3;

// Where a rank has its data, as the peer that is told addresses it.
struct Offer {
  // Otherwise the data is in the rank's staging.
  bool is_direct;
  const std::byte* input;
  const std::byte* result;
};

struct Slot {
  // The number of the meeting, and in the upper half the fingerprint of the call.
  uint64_t flag;
  Offer offer;
};

// Staging fills the rest of its allocation.
struct alignas(4096) Pad {
  // Each has one writer. Two are enough: a peer can be at most one meeting ahead of us.
  Slot slots[kChannels][kMaxBlocks][2][kMaxP2pRanks];
  // These two are for its own GPU. They are kept there so that a graph can be replayed.
  uint32_t meetings[kChannels][kMaxBlocks][kMaxP2pRanks];
  uint32_t has_failed;
  // Set by each peer once it has unmapped this rank's memory.
  uint8_t has_left[kMaxP2pRanks];
};

constexpr size_t kBlockStagingBytes = (kGpuStagingBytes - sizeof(Pad)) / kMaxBlocks / 4096 * 4096;

enum class Trouble : uint32_t { kNone, kMismatch, kTimeout };

// In pinned host memory.
struct Alarm {
  // From the host.
  uint32_t is_aborted;
  // From a kernel: what it has had with each peer.
  uint32_t troubles[kMaxP2pRanks];
};

struct Team {
  Pad* pads[kMaxP2pRanks];
  int rank;
  int size;
  int max_blocks;
  Alarm* alarm;
  uint64_t patience_nanoseconds;

  SW_HOST_DEVICE std::byte* staging(int owner, unsigned block) const {
    return reinterpret_cast<std::byte*>(pads[owner] + 1) + block * kBlockStagingBytes;
  }
};

}  // namespace shardwise::p2p
