// An engine's reduce-scatters and all-gathers over NCCL, in two levels.
//
// One ring of all W ranks passes (W - 1) / W of a buffer over each machine's link. Here a slice is
// first summed inside each machine, on the rank that has its owner's place there. Only those sums
// cross, between the ranks of the same place. With M machines that is (M - 1) / M of the buffer. An
// all-gather takes the same steps backwards. Both work in place.
#pragma once

#include "comm/nccl/nonblocking_comm.hpp"

namespace shardwise::nccl {

class TwoLevels {
 public:
  // Collective. The membership's machines must be equally large.
  TwoLevels(const Membership& membership, const HostLink& host, Device& device);

  // Leaves the sum of this rank's slice of `whole` in that slice, and overwrites the others.
  void reduce_scatter(Buffer whole, Stream stream);
  // Fills each buffer, of which this rank has its own slice.
  void all_gather(std::span<const Buffer> wholes, Stream stream);

  int local_ranks() const { return inside_.comm.size(); }
  // The NCCL communicators of this rank's machine, and of its place on every machine.
  std::array<NonBlockingComm*, 2> comms() { return {&inside_.comm, &across_.comm}; }

 private:
  // Consecutive slices that one call of a level handles. Either one rank of the level is the `root`
  // of all, or each of its ranks in turn has `slices` of them.
  struct Run {
    static constexpr int kEveryRank = -1;

    int first;
    int slices;
    int root;
  };
  struct Level {
    // `roots` has the level's rank for each slice, or -1 if the level leaves the slice alone.
    Level(const Membership& membership, const HostLink& host, Device& device,
          const std::vector<int>& members, const std::vector<int>& roots);

    NonBlockingComm comm;
    std::vector<Run> runs;
  };

  void run(Level& level, bool reduces, std::span<const Buffer> wholes, Stream stream) const;

  int size_;
  Level inside_;
  Level across_;
};

}  // namespace shardwise::nccl
