// How bytes get between ranks. A transport trusts its arguments, and its calls come one after
// another: the Communicator sees to both.
#pragma once

#include "comm/collective.hpp"
#include "comm/membership.hpp"
#include "kernels/kernels.hpp"

namespace shardwise {

// What NCCL's transport keeps for the data that it combines itself, unless a window needs more.
constexpr size_t kNcclStagingBytes = size_t{16} << 20;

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

  // A window is on a flat buffer from allocate, with an equal slice for each rank. Between its
  // opening and closing, a kernel on the same stream may use the pointers that it gave.

  // Set-up for open_sources on a buffer of this size and type.
  virtual void reserve_sources(ConstBuffer /*flat*/) {}
  // Buffers whose sum, in order, is the sum over the ranks of this rank's slice. May overwrite
  // `flat`.
  virtual Flats open_sources(Buffer flat, const std::string& label, Stream stream) = 0;
  // After this no peer reads `flat`.
  virtual void close_sources(Stream /*stream*/) {}
  // Where this rank must write its slice, besides in `flat`. No rank reads the old values any more.
  virtual Flats open_destinations(Buffer flat, const std::string& /*label*/, Stream /*stream*/) {
    return {{}, flat.dtype};
  }
  // After this `flat` has every rank's slice.
  virtual void close_destinations(Buffer flat, Stream stream) = 0;

  // Throws the transport's failure, if it has one.
  virtual void check() = 0;
  // Called now and then while the host has been waiting `seconds` for the transport's queued work.
  // Unless that work minds its own deadline, this fails the transport once the work cannot finish,
  // which ends it.
  virtual void patrol(double /*seconds*/) {}
};

// What a transport that cannot see its peers learns about them from the host.
class Roster {
 public:
  enum class Presence : uint8_t { kHere, kLeft, kDead };
  static const char* describe(Presence gone) {
    return gone == Presence::kLeft ? "destroyed its communicator" : "died or exited";
  }

  virtual Presence presence(int rank) = 0;
  // A count that each rank keeps for the others to read.
  virtual void announce(uint64_t calls) = 0;
  virtual uint64_t announced(int rank) = 0;
  // Fails every rank, unless one has failed already, and returns the first failure.
  virtual Error fail_all(Status status, const std::string& message) = 0;
  [[noreturn]] void raise(Status status, const std::string& message) {
    throw fail_all(status, message);
  }

 protected:
  ~Roster() = default;
};

// A transport between hosts, and its roster, which lives as long.
struct HostLink {
  std::shared_ptr<Transport> transport;
  Roster* roster = nullptr;
};

SW_MODULE_API void shardwise_connect_nccl(const Membership& membership, const HostLink& host,
                                          Kernels& kernels, std::shared_ptr<Transport>& transport);
SW_MODULE_API void shardwise_nccl_version(std::string& version);

}  // namespace shardwise
