// The GPU memory that the NCCL transport takes. It needs no CUDA, so that a plan can use it.
//
// NCCL's own memory is its connections. Each has buffers for every channel, which is a block of
// NCCL's kernels. The sizes are those of NCCL 2.28 between H100s on an NVSwitch, the largest case.
#pragma once

#include <algorithm>
#include <bit>

#include "comm/membership.hpp"
#include "core/buffer.hpp"

namespace shardwise::nccl {

// The buffers of one channel with one peer, in both directions.
constexpr size_t kConnectionBytes = size_t{12} << 20;
// The buffer of one channel of NVLS, in which the switch reduces, for each GPU on the switch.
constexpr size_t kNvlsBytes = size_t{2} << 20;
constexpr int kRanksOnASwitch = 8;

// The channels of a communicator. NCCL would take up to 32, each with its memory and an SM that the
// backward pass then lacks.
constexpr int kChannels = 16;

constexpr int collective_channels(Workload workload) {
  return workload == Workload::kLight ? 1 : kChannels;
}

// The channels for sends and receives. These connect every pair of ranks, so all peers together get
// 32 connections.
constexpr int message_channels(int ranks) {
  return std::clamp<int>(std::bit_floor(32U / (ranks - 1)), 1, kChannels);
}

// The memory of the collectives' connections: the ring, and from three ranks on the tree and NVLS.
constexpr size_t connection_bytes(int ranks, Workload workload) {
  const size_t further = kConnectionBytes + kNvlsBytes * std::min(ranks, kRanksOnASwitch);
  return collective_channels(workload) * (kConnectionBytes + (ranks > 2 ? further : 0));
}

// Whether an engine's buckets take two levels, on so many machines of `local_ranks` each. On more
// than 16, one ring sends at most 7% more between them, and needs no second launch.
constexpr bool has_two_levels(int machines, int local_ranks) {
  return machines > 1 && machines <= 16 && local_ranks > 1;
}

// A 16-bit bucket is widened to fp32 and summed in chunks of at most this size.
constexpr size_t kMaxWidenedBytes = size_t{128} << 20;

// The buffers for summing a 16-bit bucket of `count` elements: a chunk, and this rank's fp32 sums.
struct WideningSizes {
  WideningSizes(size_t count, int ranks)
      : chunk_bytes(std::min(count * sizeof(float), kMaxWidenedBytes)),
        sum_bytes(count / ranks * sizeof(float)) {}

  size_t chunk_bytes;
  size_t sum_bytes;
};

}  // namespace shardwise::nccl
