// All waiting and memory ordering between GPUs.
#pragma once

#include <cuda/atomic>

#include "comm/p2p/pad.hpp"

namespace shardwise::p2p {

template <class T>
using SystemAtomic = ::cuda::atomic_ref<T, ::cuda::thread_scope_system>;

struct Meeting {
  Channel channel;
  unsigned block;
  // A bit for each rank.
  uint32_t peers;
  uint32_t fingerprint;
};

inline __device__ uint64_t nanoseconds() {
  uint64_t now = 0;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

// One thread signals `peer`, and waits for its signal.
inline __device__ bool signal_and_wait(const Team& team, const Meeting& meeting, int peer,
                                       const Offer& ours, Offer& theirs) {
  constexpr auto kRelaxed = ::cuda::memory_order_relaxed;
  constexpr uint64_t kNanosecondsBetweenLooks = 200'000;  // The host's memory is far away.
  Pad& pad = *team.pads[team.rank];
  const SystemAtomic<uint32_t> has_failed(pad.has_failed);
  const auto give_up = [&](Trouble trouble) {
    if (trouble != Trouble::kNone) {
      SystemAtomic<uint32_t>(team.alarm->troubles[peer]).store(uint32_t(trouble), kRelaxed);
    }
    has_failed.store(1, kRelaxed);
    return false;
  };
  if (has_failed.load(kRelaxed) != 0) return false;

  const int here = static_cast<int>(meeting.channel);
  const int there = here == 0 ? 0 : kChannels - here;
  const uint32_t number = ++pad.meetings[here][meeting.block][peer];
  const uint64_t flag = uint64_t{meeting.fingerprint} << 32 | number;
  Slot& out = team.pads[peer]->slots[there][meeting.block][number % 2][team.rank];
  Slot& in = pad.slots[here][meeting.block][number % 2][peer];

  out.offer = ours;
  SystemAtomic<uint64_t>(out.flag).store(flag, ::cuda::memory_order_release);

  const uint64_t start = nanoseconds();
  for (uint64_t looked = start;;) {
    const uint64_t seen = SystemAtomic<uint64_t>(in.flag).load(::cuda::memory_order_acquire);
    if (seen == flag) break;
    if (static_cast<uint32_t>(seen) == number) return give_up(Trouble::kMismatch);
    const uint64_t now = nanoseconds();
    if (now - looked < kNanosecondsBetweenLooks) continue;
    looked = now;
    if (has_failed.load(kRelaxed) != 0 ||
        SystemAtomic<uint32_t>(team.alarm->is_aborted).load(kRelaxed) != 0) {
      return give_up(Trouble::kNone);
    }
    // The clock may be set back.
    if (now > start && now - start > team.patience_nanoseconds) return give_up(Trouble::kTimeout);
  }
  theirs = in.offer;
  return true;
}

// For all threads of a block. After it, they see all that the peers' blocks, and earlier work on
// their streams, did before it. Offers are by rank, and `theirs` is in shared memory. If it returns
// false the communicator has failed, and the kernel must return.
inline __device__ bool meet(const Team& team, const Meeting& meeting, const Offer& ours,
                            Offer* theirs) {
  __syncthreads();
  const int peer = threadIdx.x;
  const bool is_mine = peer < team.size && (meeting.peers >> peer & 1) != 0;
  return __syncthreads_and(!is_mine || signal_and_wait(team, meeting, peer, ours, theirs[peer]));
}

}  // namespace shardwise::p2p
