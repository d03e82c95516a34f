// The levels of comm/two_levels.hpp over NCCL, for an engine's buffers. Each has an NCCL
// communicator of its members, and works in place.
#pragma once

#include "comm/nccl/nonblocking_comm.hpp"
#include "comm/two_levels.hpp"

namespace shardwise::nccl {

class Levels final : private LevelTransport {
 public:
  // Collective. The membership's machines must be equally large, so that all slices of a level have
  // the same members.
  Levels(const Membership& membership, const HostLink& host, Device& device);

  // Leaves the sum of this rank's slice of `whole` in that slice, and overwrites the others.
  void reduce_scatter(Buffer whole, Stream stream);
  // Fills each buffer, of which this rank has its own slice.
  void all_gather(std::span<const Buffer> wholes, Stream stream);

  int local_ranks() const { return two_levels_.inside().size(); }
  std::array<NonBlockingComm*, 2> comms() { return {&inside_.comm, &across_.comm}; }

 private:
  // Consecutive slices that one NCCL call handles. Either one member is the `root` of all, or each
  // member in turn is the root of `slices` of them.
  struct Run {
    static constexpr int kEveryMember = -1;

    int first;
    int slices;
    int root;
  };
  struct Group {
    Group(const Level& level, const Membership& membership, const HostLink& host, Device& device);

    NonBlockingComm comm;
    std::vector<Run> runs;
  };

  void reduce(const Level& level) override { run(level, true); }
  void broadcast(const Level& level) override { run(level, false); }
  void run(const Level& level, bool reduces);

  Machines machines_;
  TwoLevels two_levels_;
  Group inside_;
  Group across_;
  // The arguments of the call that is being made.
  std::span<const Buffer> wholes_;
  Stream stream_;
};

}  // namespace shardwise::nccl
