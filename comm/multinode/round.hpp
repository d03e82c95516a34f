// One round of a large collective across machines: a step in which a rank sends each peer one
// message at most. It is the host's transport for the levels of comm/two_levels.hpp, which are
// shared memory inside a machine, and the wire across machines. Terms:
//
//   part      A round's share of a slice: the data that is for one rank, or from one rank.
//   staging   A rank's buffer in shared memory, through which parts pass within a machine.
//   slot      Room for a part for every rank, in the queue's outbox and in its inbox.
//
// A round *begins* by starting its messages, and *ends* by waiting for them and writing its
// results. The object then serves another round.
#pragma once

#include "comm/multinode/agreement.hpp"
#include "comm/multinode/reduction.hpp"

namespace shardwise::multinode {

// Gives the part that is for a rank, or from it. All ranks must agree on each part's count. It is
// called until the round ends.
using Parts = std::function<Buffer(int rank)>;

// The staging buffers of this machine's ranks. Each has two halves that are used in turn, since a
// local peer can be one barrier ahead at most.
class Staging {
 public:
  // Collective.
  Staging(shm::Group& group, size_t half_bytes)
      : group_(group),
        half_bytes_(half_bytes),
        own_(group.size() > 1 ? group.heap().allocate(2 * half_bytes).data() : nullptr) {}

  void turn() { ++turns_; }
  // The half that is in use.
  std::byte* of(int local_rank) const {
    return group_.heap().counterpart(own_, local_rank) + turns_ % 2 * half_bytes_;
  }
  size_t bytes() const { return own_ != nullptr ? 2 * half_bytes_ : 0; }

 private:
  shm::Group& group_;
  size_t half_bytes_;
  std::byte* own_;
  size_t turns_ = 0;
};

class Round final : private LevelTransport {
 public:
  struct Slot {
    Channel channel;
    std::byte* outbox;
    std::byte* inbox;
    // A part has this many bytes at most, but a round's only part may fill its slot.
    size_t part_bytes;
  };

  Round(ControlPlane& control, Agreement& agreement, Staging& staging, int rank, Slot slot)
      : control_(control), agreement_(agreement), staging_(staging), rank_(rank), slot_(slot) {}

  // These three begin the round.
  // Gives each rank the reduction of all ranks' parts for it. With addends, an fp32 part for this
  // rank must be the result itself.
  void reduce_scatter(const Parts& parts, const Reduction& reduction, Buffer result);
  // Gives all ranks each rank's part.
  void all_gather(const TwoLevels& levels, ConstBuffer own, const Parts& parts);
  // Sends each part straight to its rank. An outgoing and an incoming part may be the same memory.
  void direct(const Parts& outgoing, const Parts& incoming);

  void end();

 private:
  void reduce(const Level& level) override {
    level.is_inside() ? reduce_in_memory(level) : reduce_on_wire(level);
  }
  void broadcast(const Level& level) override {
    level.is_inside() ? broadcast_in_memory(level) : broadcast_on_wire(level);
  }
  void after_crossing(const std::function<void()>& next) override { at_end_ = next; }

  void reduce_in_memory(const Level& level);
  void reduce_on_wire(const Level& level);
  void broadcast_on_wire(const Level& level);
  void broadcast_in_memory(const Level& level);

  void send(int peer, std::byte* data, size_t bytes);
  void begin_receiving();
  void receive(int peer, std::byte* data, size_t bytes);
  size_t offset_of(int rank, ConstBuffer part = {}) const;

  ControlPlane& control_;
  Agreement& agreement_;
  Staging& staging_;
  int rank_;
  Slot slot_;

  // The arguments of the round that is under way. `own_` is this rank's result in a reduce-scatter,
  // and its input in an all-gather.
  Parts parts_;
  std::optional<Reduction> reduction_;
  Buffer own_;
  // Whether this is the first round of its call, whose messages the Agreement may enclose.
  bool is_first_ = false;
  // This machine's partial of this rank's own slice.
  void* own_partial_ = nullptr;
  std::vector<void*> sources_;
  std::function<void()> at_end_;
};

}  // namespace shardwise::multinode
