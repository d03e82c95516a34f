// How bytes get between ranks. A transport trusts its arguments, and its calls come one after
// another: the Communicator sees to both.
#pragma once

#include "comm/collective.hpp"
#include "comm/health.hpp"
#include "kernels/kernels.hpp"

namespace shardwise {

// What a transport keeps on a GPU for data on its way.
constexpr size_t kGpuStagingBytes = size_t{16} << 20;
constexpr int kMaxP2pRanks = 16;

class Transport {
 public:
  virtual ~Transport() = default;

  virtual void run(const Collective& call, Stream stream) = 0;
  virtual void exchange(const Exchange& exchange, Stream stream) = 0;

  // Compares `label` between the ranks, if the transport can at no cost.
  virtual void agree(const std::string& /*label*/, Stream /*stream*/) {}

  // Collective and blocking. Throws kMemory if this rank is short, and stays usable.
  virtual Memory allocate(size_t bytes) = 0;
  // No rank will touch this result of allocate again.
  virtual void discard(const Memory& /*memory*/) {}

  // All-gathers whose inputs are at the same places, in memory from allocate, on every rank.
  virtual void gather(std::span<const Collective> calls, Stream stream) {
    for (const Collective& call : calls) run(call, stream);
  }

  // A window is on a flat buffer from allocate, with an equal slice for each rank. Between its
  // opening and closing, a kernel on the same stream may use the pointers that it gave.

  // Whether no peer ever addresses a window's buffer. Any memory of the device will then do, and
  // the kernel that writes to a window of destinations may as well run before it opens.
  virtual bool has_local_windows() const { return false; }
  // Set-up, once, for open_sources on 16-bit buffers of up to `count` elements.
  virtual void reserve_sources(size_t /*count*/) {}
  // Buffers whose sum, in order, is the sum over the ranks of this rank's slice. May overwrite
  // `flat`.
  virtual PeerBuffers open_sources(Buffer flat, const std::string& label, Stream stream) = 0;
  // After this no peer reads `flat`.
  virtual void close_sources(Stream /*stream*/) {}
  // Where this rank must write its slice, besides in `flat`. No rank reads the old values any more.
  virtual PeerBuffers open_destinations(Buffer flat, const std::string& /*label*/,
                                        Stream /*stream*/) {
    return {{}, flat.dtype};
  }
  // After this `flat` has every rank's slice.
  virtual void close_destinations(Buffer flat, const std::string& label, Stream stream) = 0;

  // What it holds on its device because the ranks are on several machines.
  virtual size_t bytes_for_machines() const { return 0; }

  // Throws the transport's failure, if it has one.
  virtual void check() = 0;
  // Ends queued work that cannot notice a failure by itself. Any thread may call this and `check`.
  virtual void abort() {}
};

// A transport between the hosts of the same ranks, and its roster. Both outlive their user.
struct HostLink {
  Transport& transport;
  HealthMonitor& health;
};

SW_MODULE_API void shardwise_connect_nccl(const Membership& membership, const HostLink& host,
                                          Device& device, std::shared_ptr<Transport>& transport);
// Collective. If it throws on any rank, the transport is of no use on the others.
SW_MODULE_API void shardwise_connect_p2p(const Membership& membership, const HostLink& host,
                                         Device& device, std::shared_ptr<Transport>& transport);
// Throws kUnavailable if NCCL cannot be loaded.
SW_MODULE_API void shardwise_nccl_version(std::string& version);

}  // namespace shardwise
