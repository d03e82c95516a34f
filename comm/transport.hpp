// The interface that every transport implements: collectives, sends and receives, memory that peers
// can address, and windows. A transport trusts its arguments, and gets one call at a time. The
// Communicator ensures both.
#pragma once

#include "comm/collective.hpp"
#include "comm/exchange.hpp"
#include "comm/health.hpp"
#include "kernels/kernels.hpp"

namespace shardwise {

// The size of the buffer that a GPU transport keeps for data in transit.
constexpr size_t kGpuStagingBytes = size_t{16} << 20;
constexpr int kMaxP2pRanks = 16;

class Transport {
 public:
  virtual ~Transport() = default;

  virtual void run(const Collective& call, Stream stream) = 0;
  // None of the transfers is with this rank itself.
  virtual void exchange(const Exchange& exchange, Stream stream) = 0;
  // Runs a tagged message on a GPU, for a GpuLane. It may be called during any other call, and its
  // kernel shares nothing with theirs. The peer is about to launch the other end.
  virtual void run_tagged(const Transfer& /*transfer*/, Stream /*stream*/) {
    fail(Status::kSystem, "this transport has no GPU");
  }

  // Compares `label` between the ranks, if the transport can at no cost.
  virtual void agree(const std::string& /*label*/, Stream /*stream*/) {}

  // Allocates memory for sw_comm_alloc. Collective and blocking. If this rank is short of memory it
  // throws kMemory, and the transport stays usable.
  virtual Memory allocate(size_t bytes) = 0;
  // Releases a result of `allocate`, which no rank will touch again.
  virtual void discard(std::byte* /*data*/) {}

  // Whether every rank has all ranks' results of `allocate` mapped. If so, `counterpart` gives the
  // place in a rank's that corresponds to `data` in this rank's.
  virtual bool maps_peers() const { return false; }
  virtual std::byte* counterpart(const void* /*data*/, int /*rank*/) const { return nullptr; }
  // On the host those results lie one after another, by rank. This maps that whole range once more,
  // copy-on-write.
  virtual Memory map_privately(const void* /*data*/) const { return {}; }

  // Runs several all-gathers. If the transport maps its peers, their inputs are in memory from
  // `allocate`, at the same offsets on every rank.
  virtual void gather(std::span<const Collective> calls, Stream stream) {
    for (const Collective& call : calls) run(call, stream);
  }

  // A *window* lets a kernel do the communication of a reduce-scatter or an all-gather itself. It
  // is opened on a flat buffer from `allocate`, which has an equal slice for each rank, and gives
  // pointers: *sources* to sum, or *destinations* to write to. A kernel on the same stream may use
  // them until the window is closed. Shared memory and p2p give the peers' own memory. The other
  // transports give local memory, and communicate when the window opens or closes.

  // Whether no peer ever addresses a window's buffer. Any memory of the device will then do, and
  // the kernel that writes to a window of destinations may as well run before it opens.
  virtual bool has_local_windows() const { return false; }
  // Allocates, once, what `open_sources` needs for 16-bit buffers of up to `count` elements.
  virtual void reserve_sources(size_t /*count*/) {}
  // With Membership::compress: allocates, once, the addends for buffers of up to `count` elements.
  virtual void reserve_addends(size_t /*count*/) {}
  // Returns buffers whose sum, in order, is the sum over all ranks of this rank's slice of `flat`.
  // It may overwrite `flat`. With Membership::compress, the slices are whole blocks, and the other
  // machines' sums come as encoded addends.
  virtual PeerBuffers open_sources(Buffer flat, const std::string& label, Stream stream) = 0;
  // Closes the window of sources. Afterwards no peer reads `flat`.
  virtual void close_sources(Stream /*stream*/) {}
  // Returns where this rank must write its slice, besides in `flat`. No rank reads the old values
  // any more.
  virtual PeerBuffers open_destinations(Buffer flat, const std::string& /*label*/,
                                        Stream /*stream*/) {
    return {{}, flat.dtype};
  }
  // Closes the window of destinations. Afterwards `flat` has every rank's slice.
  virtual void close_destinations(Buffer flat, const std::string& label, Stream stream) = 0;

  // The device memory that the transport holds only because the ranks are on several machines.
  virtual size_t bytes_for_machines() const { return 0; }

  // Throws the transport's failure, if it has one.
  virtual void check() = 0;
  // Ends queued work that cannot notice a failure by itself. Any thread may call this and `check`.
  virtual void abort() {}

 protected:
  template <class Body>
  void abort_on_error(const Body& body) try {
    body();
  } catch (const Error&) {
    abort();
    throw;
  }
};

// What a GPU transport uses of the host transport between the same ranks. Both outlive it.
struct HostLink {
  Transport& transport;
  HealthMonitor& health;
};

// The entry points of the CUDA module.

// Makes the NCCL transport. Collective.
SW_MODULE_API void shardwise_connect_nccl(const Membership& membership, const HostLink& host,
                                          Kernels& kernels, std::shared_ptr<Transport>& transport);
// Makes the p2p transport. Collective. If it throws on any rank, the others must discard theirs.
SW_MODULE_API void shardwise_connect_p2p(const Membership& membership, const HostLink& host,
                                         Device& device, std::shared_ptr<Transport>& transport);
// Gives NCCL's version. Throws kUnavailable if NCCL cannot be loaded.
SW_MODULE_API void shardwise_nccl_version(std::string& version);

}  // namespace shardwise
