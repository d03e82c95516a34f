// The barrier between GPUs, which holds all their waiting and memory ordering.
//
// Block b of a rank synchronizes only with block b of its peers, so no barrier spans a grid. Thread
// p of the block handles peer p. It counts the barrier, writes a signal into the peer's pad with
// release order, and spins on its own pad, with acquire order, until the peer's signal has the same
// number. With N ranks that is one step of N - 1 remote writes, and all polling is of local memory.
//
// A signal also carries the call's fingerprint and the location of the sender's data. So a mismatch
// is found at no extra cost, and the hosts need not tell each other whose buffers are shared. A
// thread gives up on a mismatch, at its timeout, or when the host aborts. Every later barrier then
// fails at once.
#pragma once

#include <cuda/atomic>

#include "comm/p2p/signal_pad.hpp"
#include "core/timeouts.hpp"

namespace shardwise::p2p {

template <class T>
using SystemAtomic = ::cuda::atomic_ref<T, ::cuda::thread_scope_system>;

// Identifies a barrier, and who takes part in it.
struct Barrier {
  Channel channel;
  unsigned block;
  // A bit for each rank that takes part.
  uint32_t peers;
  uint32_t fingerprint;
};

inline __device__ uint64_t nanoseconds() {
  uint64_t now = 0;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

// Signals `peer`, and waits for its signal. One thread calls it. Returns false if it gives up.
inline __device__ bool signal_and_wait(const DeviceComm& comm, const Barrier& barrier, int peer,
                                       const Location& ours, Location& theirs) {
  constexpr auto kRelaxed = ::cuda::memory_order_relaxed;
  constexpr uint64_t kPollNanoseconds = timeouts::kP2pKernelPoll * 1e9;
  SignalPad& pad = *comm.pads[comm.rank];
  const SystemAtomic<uint32_t> has_failed(pad.has_failed);
  const auto give_up = [&](Fault fault) {
    if (fault != Fault::kNone) {
      SystemAtomic<uint32_t>(comm.host_flags->faults[peer]).store(uint32_t(fault), kRelaxed);
    }
    has_failed.store(1, kRelaxed);
    return false;
  };
  if (has_failed.load(kRelaxed) != 0) return false;

  // A send pairs with a receive, and a collective with a collective.
  const int here = static_cast<int>(barrier.channel);
  const int there = here == 0 ? 0 : kChannels - here;
  const uint32_t number = ++pad.barrier_counts[here][barrier.block][peer];
  const uint64_t flag = uint64_t{barrier.fingerprint} << 32 | number;
  Signal& out = comm.pads[peer]->signals[there][barrier.block][number % 2][comm.rank];
  Signal& in = pad.signals[here][barrier.block][number % 2][peer];

  out.location = ours;
  SystemAtomic<uint64_t>(out.flag).store(flag, ::cuda::memory_order_release);

  const uint64_t start = nanoseconds();
  for (uint64_t polled = start;;) {
    const uint64_t seen = SystemAtomic<uint64_t>(in.flag).load(::cuda::memory_order_acquire);
    if (seen == flag) break;
    if (static_cast<uint32_t>(seen) == number) return give_up(Fault::kMismatch);
    const uint64_t now = nanoseconds();
    if (now - polled < kPollNanoseconds) continue;
    polled = now;
    if (has_failed.load(kRelaxed) != 0 ||
        SystemAtomic<uint32_t>(comm.host_flags->is_aborted).load(kRelaxed) != 0) {
      return give_up(Fault::kNone);
    }
    // The clock may be set back.
    if (now > start && now - start > comm.timeout_nanoseconds) return give_up(Fault::kTimeout);
  }
  theirs = in.location;
  return true;
}

// Waits for the same block of the peers. All threads of the block must call it. Afterwards they see
// all that those blocks, and earlier work on their streams, did before it. `theirs` is in shared
// memory, and gets each peer's location, by rank. If it returns false the communicator has failed,
// and the kernel must return.
inline __device__ bool block_barrier(const DeviceComm& comm, const Barrier& barrier,
                                     const Location& ours, Location* theirs) {
  __syncthreads();
  const int peer = threadIdx.x;
  const bool is_mine = peer < comm.size && (barrier.peers >> peer & 1) != 0;
  return __syncthreads_and(!is_mine || signal_and_wait(comm, barrier, peer, ours, theirs[peer]));
}

}  // namespace shardwise::p2p
