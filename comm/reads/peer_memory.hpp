// Memory that any rank of a communicator can read without its owner taking part.
//
// All ranks make the same allocations, so a rank names a place in a peer's memory by the same place
// in its own. If it can, it maps the peer's memory: shared memory on the host, and CUDA IPC between
// the GPUs of a machine. Otherwise it asks the peer's Server. Nothing here orders a read with the
// owner's writes. The user does that with collectives, before and after each change.
#pragma once

#include "comm/communicator.hpp"
#include "comm/reads/server.hpp"

namespace shardwise::reads {

class PeerMemory {
 public:
  explicit PeerMemory(Communicator& comm) : comm_(comm) {}
  // No work that reads a peer's memory may be left.
  ~PeerMemory();
  PeerMemory(const PeerMemory&) = delete;

  // These three are collective and blocking.
  // Gives zeroed memory of the device, on which the communicator may also open windows, or pinned
  // memory of the host.
  Memory allocate(size_t bytes, bool pinned);
  // Lets the peers read a whole allocation of the device that was made for another communicator.
  Memory expose(const SharedMemory& memory);
  // Maps the peers' counterparts of an allocation, and returns whether every rank has them all.
  bool map_all(const void* own);

  // Lets the peers read this rank's part of a buffer that all have mapped, and that is cut into a
  // part of that size for each rank. It needs no other rank.
  void add_part(const SharedMemory& own);

  // Where this rank has mapped a rank's counterpart of `own`, or null if it cannot map it.
  const std::byte* address(int rank, const void* own);
  // Copies a rank's counterpart of `own` to host or device memory, and blocks until that is done.
  void read(int rank, ConstBuffer own, void* into);

  // For other questions to the servers, which exist unless all memory is the host's shared memory.
  bool has_server() const { return server_ != nullptr; }
  Server& server() const { return *server_; }
  // Waits for an answer. Throws if the peer is gone, any rank fails, or time runs out.
  std::string await(int peer, uint64_t ticket, const char* what);
  Communicator& comm() const { return comm_; }

 private:
  struct Region {
    SharedMemory own;
    size_t number;
    // By rank: where it is mapped, and until that has been tried, the handle to try.
    std::vector<const std::byte*> mapped;
    std::vector<std::optional<Device::SharingHandle>> handles = {};
  };

  Region& add(const SharedMemory& memory);
  void exchange_handles(Region& region);
  void start_server();
  // Needs the mutex.
  Region& region_of(const void* own);

  Communicator& comm_;
  std::shared_ptr<Server> server_;
  // Guards the rest, since a host stream may read too.
  std::mutex mutex_;
  std::map<const void*, Region> regions_;
  std::vector<Owner> mappings_;
};

}  // namespace shardwise::reads
