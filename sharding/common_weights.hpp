// Stage 3 on one host: the shard group's weights as one copy in shared memory.
//
// Each bucket lies there whole, and a rank's shard is its part of that. The buckets are laid out as
// units have them, so a unit needs no gather. The caller reads it *in place*, through a private
// view, so that a stray write reaches neither the shards nor another rank.
#pragma once

#include "comm/reads/peer_memory.hpp"
#include "core/host/private_view.hpp"
#include "sharding/arena.hpp"

namespace shardwise {

// For each unit, whether it can be read in place if the weights are common. One that shares tied
// weights with an earlier unit cannot. Neither can any if the caller wants them in other memory.
std::vector<bool> units_in_place(const Config& config, const Layout& layout);

class CommonWeights {
 public:
  // Whether an engine whose shard group is `shards` has its weights so.
  static bool are_possible(const Config& config, const Communicator& shards) {
    return !config.keeps_weights() && !config.compresses_weights &&
           shards.device().has_host_memory() && shards.maps_peers();
  }

  // Zeroed. Collective and blocking.
  CommonWeights(const Config& config, const Layout& layout, reads::PeerMemory& peers);

  // This rank's shard of each bucket.
  Arena shards() const { return {memory_.part(0, memory_.bytes()), shards_}; }
  // A bucket as its owners have it.
  ConstBuffer whole(size_t bucket) const { return wholes_[bucket]; }

  // Null if this rank cannot have one. It then gathers every unit.
  const PrivateView* view() const { return view_ ? &*view_ : nullptr; }
  // Where the caller reads a unit in place. It is empty for a unit that must be gathered.
  Buffer in_place(size_t unit) const { return in_place_[unit]; }

 private:
  SharedMemory memory_;
  std::optional<PrivateView> view_;
  std::vector<Buffer> wholes_;
  std::vector<Buffer> shards_;
  std::vector<Buffer> in_place_;
};

}  // namespace shardwise
