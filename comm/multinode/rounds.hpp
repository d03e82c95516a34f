// The rounds of which a large collective across machines is made, and their overlap.
//
// Data crosses the wire once for each machine, not once for each rank: a machine reduces its ranks'
// values before they leave, and shares what it receives through shared memory. Terms:
//
//   round     A step in which a rank sends each peer one message at most.
//   part      The data of a round that is for one rank, or from one rank.
//   delegate  On each machine, the one rank that reduces for a given rank and receives from it. The
//             ranks of a machine share this work evenly, however the job is spread.
//   staging   A rank's buffer in shared memory, through which parts pass within a machine.
//   slot      Room for a part for every rank, in the queue's outbox and in its inbox.
//
// A round *begins* by starting its messages, and *ends* by waiting for them and writing its
// results. Up to kRoundsInFlight are under way, each with a slot and a channel of its own, so the
// wire is busy while the rank copies and adds. They end in the order in which they began. All ranks
// must begin and end the same rounds in the same order.
#pragma once

#include "comm/multinode/agreement.hpp"
#include "comm/multinode/reduction.hpp"

namespace shardwise::multinode {

class Rounds {
 public:
  // Gives the part that is for a rank, or from it. All ranks must agree on each part's count. It is
  // called until the round ends.
  using Parts = std::function<Buffer(int rank)>;

  // The room that this class takes in the queue's outbox and inbox, after that of the Agreement.
  static size_t box_bytes(int ranks, size_t part_bytes) {
    return kRoundsInFlight * ranks * part_bytes;
  }

  // Collective. A part has `part_bytes` at most, but a round's only part may fill its slot.
  Rounds(ControlPlane& control, Agreement& agreement, int rank, size_t part_bytes);

  // These three begin a round, and return its number.

  // Gives each rank the reduction of all ranks' parts for it.
  size_t reduce(const Parts& parts, const Reduction& reduction, Buffer result);
  // Gives all ranks each rank's part.
  size_t gather(ConstBuffer own, const Parts& parts);
  // Sends each part straight to its rank. An outgoing and an incoming part may be the same memory.
  size_t direct(const Parts& outgoing, const Parts& incoming);

  // Ends the round of this number, and those before it.
  void end_through(size_t round);
  void end_all();

  size_t staging_bytes() const { return staging_ != nullptr ? 2 * slot_bytes_ : 0; }

 private:
  struct Slot {
    Channel channel;
    std::byte* outbox;
    std::byte* inbox;
    // Writes the results of the round that has the slot, once its messages are done.
    std::function<void()> write_results;
  };

  Slot& free_slot();
  void stage_for_delegates(const Parts& parts, const Machines& machines);
  void combine_local(const Parts& parts, const Reduction& reduction, int rank, void* partial);
  void share_gathered(ConstBuffer own, const Parts& parts, const std::byte* inbox);
  size_t offset_of(int rank, ConstBuffer part) const;
  std::byte* staging(int rank) const;

  ControlPlane& control_;
  Agreement& agreement_;
  shm::Group& group_;
  MessageQueue& queue_;
  const Machines& machines_;
  int rank_;
  int size_;
  size_t part_bytes_;
  size_t slot_bytes_;
  std::vector<Slot> slots_;
  size_t begun_ = 0;
  size_t ended_ = 0;
  // Has two halves that are used in turn, since a local peer can be one barrier ahead at most.
  std::byte* staging_ = nullptr;
  size_t stagings_ = 0;
  std::vector<void*> sources_;
};

}  // namespace shardwise::multinode
