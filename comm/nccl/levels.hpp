// The levels of comm/two_levels.hpp over NCCL, for an engine's buffers. Each has an NCCL
// communicator of its members, and works in place.
#pragma once

#include "comm/nccl/nonblocking_comm.hpp"
#include "comm/two_levels.hpp"

namespace shardwise::nccl {

// One level, whose slices all have the same members.
class LevelComm {
 public:
  // Collective over the whole membership.
  LevelComm(const Level& level, const Membership& membership, const HostLink& host, Device& device);

  // Reduces each slice of the buffers to its root, or broadcasts it from there, in one NCCL group.
  void run(std::span<const Buffer> wholes, bool reduces, Stream stream);
  NonBlockingComm& comm() { return comm_; }

 private:
  // Consecutive slices that one NCCL call handles. Either one member is the `root` of all, or each
  // member in turn is the root of `slices` of them.
  struct Run {
    static constexpr int kEveryMember = -1;

    int first;
    int slices;
    int root;
  };

  NonBlockingComm comm_;
  int ranks_;
  std::vector<Run> runs_;
};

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
  LevelComm& inside() { return inside_; }
  std::array<NonBlockingComm*, 2> comms() { return {&inside_.comm(), &across_.comm()}; }

 private:
  void reduce(const Level& level) override { comm_of(level).run(wholes_, true, stream_); }
  void broadcast(const Level& level) override { comm_of(level).run(wholes_, false, stream_); }
  LevelComm& comm_of(const Level& level) { return level.is_inside() ? inside_ : across_; }

  Machines machines_;
  TwoLevels two_levels_;
  LevelComm inside_;
  LevelComm across_;
  // The arguments of the call that is being made.
  std::span<const Buffer> wholes_;
  Stream stream_;
};

}  // namespace shardwise::nccl
