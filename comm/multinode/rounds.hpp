// Overlaps the rounds of a large collective across machines.
//
// Up to kRoundsInFlight are under way, each with a slot and a channel of its own, so the wire is
// busy while the rank copies and adds. They end in the order in which they began. All ranks must
// begin and end the same rounds in the same order.
#pragma once

#include "comm/multinode/round.hpp"

namespace shardwise::multinode {

class Rounds {
 public:
  // The room that this class takes in the queue's outbox and inbox, after that of the Agreement.
  static size_t box_bytes(int ranks, size_t part_bytes) {
    return kRoundsInFlight * ranks * part_bytes;
  }

  // Collective.
  Rounds(ControlPlane& control, Agreement& agreement, int rank, size_t part_bytes);

  // Returns the next round, which the caller must begin at once.
  Round& next();
  // How many rounds of this call have begun.
  size_t begun() const { return begun_; }
  // Ends the first `count` rounds of this call.
  void end_first(size_t count);
  void end_all();

  size_t staging_bytes() const { return staging_.bytes(); }

 private:
  Staging staging_;
  std::vector<Round> rounds_;
  size_t begun_ = 0;
  size_t ended_ = 0;
};

}  // namespace shardwise::multinode
