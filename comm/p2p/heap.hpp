// GPU memory that all ranks have mapped, through CUDA IPC.
#pragma once

#include <map>

#include "comm/p2p/pad.hpp"

namespace shardwise::p2p {

using ByRank = std::array<std::byte*, kMaxP2pRanks>;

class Heap {
 public:
  Heap(const Membership& membership, const HostLink& host, Device& device);
  // Not collective. It never frees memory that a living peer still has mapped.
  ~Heap();

  // Collective and blocking. If it fails on a rank it throws there, and gives null on the others.
  // The first allocation must be the Pad's.
  std::byte* allocate(size_t bytes);
  // Collective and blocking.
  void free(std::byte* data);

  // Collective and blocking, on the host.
  template <class T>
  std::vector<T> share(const T& own) {
    std::vector<T> all(size_, own);
    const Buffer bytes{all.data(), sizeof(T) * size_};
    host_.transport.run(all_gather_in_place(bytes, rank_, size_, "the mapping of GPU memory"), {});
    return all;
  }

  // Names a place in an allocation, in the same words on every rank.
  std::string name_of(const void* data) const;
  // For an address in an allocation: the same place in each rank's part, as this rank addresses it.
  ByRank counterparts(const void* data) const;
  // How each rank addresses this buffer of ours, if it is in an allocation.
  std::optional<ByRank> as_others_see(ConstBuffer buffer) const;

 private:
  struct Allocation {
    Memory own;
    ByRank theirs_here = {};
    ByRank ours_there = {};
    size_t number = 0;
  };

  const Allocation* find(ConstBuffer buffer) const;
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
