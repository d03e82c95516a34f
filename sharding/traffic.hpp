// How many bytes a layout sends: from a rank, or from a whole machine to the other machines.
#pragma once

#include "core/device.hpp"
#include "sharding/layout.hpp"

namespace shardwise {

class Traffic {
 public:
  // Counts what leaves a run of `machine_ranks` ranks, so with 1 it counts what a rank sends. That
  // number must divide the ranks, and divide the size of a shard group or be a multiple of it.
  Traffic(const Config& config, const Layout& layout, DeviceKind device, bool is_p2p,
          int machine_ranks = 1);

  // What is sent to sum a unit's gradients, and to make a bucket's weights whole.
  size_t to_reduce(size_t unit) const;
  size_t to_gather(size_t bucket) const;
  // What is sent in a step of one pass.
  size_t in_a_step() const;

 private:
  size_t slices_sent(int group_ranks, int local_ranks) const;
  size_t to_sum(const Bucket& bucket) const;

  const Config& config_;
  const Layout& layout_;
  bool is_nccl_;
  int machine_ranks_;
};

}  // namespace shardwise
