// GPU memory that all ranks have mapped, through CUDA IPC.
#pragma once

#include <map>

#include "comm/p2p/signal_pad.hpp"

namespace shardwise::p2p {

using ByRank = std::array<std::byte*, kMaxP2pRanks>;

class Heap {
 public:
  Heap(const Membership& membership, const HostLink& host, Device& device);
  // Unmaps the peers' memory. Not collective. It never frees memory that a living peer still maps.
  ~Heap();

  // Allocates on every rank, and maps the peers' parts. Collective and blocking. If it fails on a
  // rank it throws there, and returns null on the others. The first allocation must be the
  // SignalPad's.
  std::byte* allocate(size_t bytes);
  // Keeps this rank's part of an allocation from being freed.
  Memory hold(std::byte* data, size_t bytes) const {
    return allocations_.at(data).own.part(0, bytes);
  }
  // Frees an allocation once all ranks have unmapped it. Collective and blocking.
  void free(std::byte* data);

  // Returns every rank's `own`, over the host transport. Collective and blocking.
  template <class T>
  std::vector<T> share(const T& own) {
    std::vector<T> all(size_, own);
    const Buffer bytes{all.data(), sizeof(T) * size_};
    host_.transport.run(all_gather_in_place(bytes, rank_, size_, "the mapping of GPU memory"), {});
    return all;
  }

  // Names a place in an allocation, in the same words on every rank.
  std::string name_of(const void* data) const;
  // Returns this rank's addresses of the place in each rank's part that corresponds to `data`.
  ByRank counterparts(const void* data) const { return *translate({data}, &Allocation::peers); }
  // Returns each rank's address of a buffer of this rank's, if it is in an allocation.
  std::optional<ByRank> as_others_see(ConstBuffer buffer) const {
    return translate(buffer, &Allocation::own_at_peers);
  }

 private:
  struct Allocation {
    SharedMemory own;
    // The addresses of the peers' parts in this process, and of this rank's part in theirs.
    ByRank peers = {};
    ByRank own_at_peers = {};
    size_t number = 0;
  };

  const Allocation* find(ConstBuffer buffer) const;
  // Adds the buffer's offset within its allocation to each of that allocation's `bases`.
  std::optional<ByRank> translate(ConstBuffer buffer, ByRank Allocation::*bases) const;
  void unmap(Allocation& allocation) const;
  void leave();

  int rank_;
  int size_;
  HostLink host_;
  Device& device_;
  std::map<std::byte*, Allocation> allocations_;
  size_t allocation_count_ = 0;
  std::byte* pad_ = nullptr;
};

}  // namespace shardwise::p2p
