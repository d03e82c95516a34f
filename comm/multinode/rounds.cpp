#include "comm/multinode/rounds.hpp"

namespace shardwise::multinode {

Rounds::Rounds(ControlPlane& control, Agreement& agreement, int rank, size_t part_bytes)
    : staging_(control.group(), control.machines().ranks() * part_bytes) {
  const Machines& machines = control.machines();
  for (int slot = 0; slot < kRoundsInFlight; ++slot) {
    const size_t offset =
        Agreement::box_bytes(machines.count()) + slot * part_bytes * machines.ranks();
    rounds_.emplace_back(control, agreement, staging_, rank,
                         Round::Slot{.channel = round_channel(slot),
                                     .outbox = control.queue().outbox() + offset,
                                     .inbox = control.queue().inbox() + offset,
                                     .part_bytes = part_bytes});
  }
}

Round& Rounds::next() {
  if (begun_ >= kRoundsInFlight) end_first(begun_ - kRoundsInFlight + 1);
  return rounds_[begun_++ % kRoundsInFlight];
}

void Rounds::end_first(size_t count) {
  for (; ended_ < count; ++ended_) rounds_[ended_ % kRoundsInFlight].end();
}

// The next call starts in the first slot again, which is then still in the cache.
void Rounds::end_all() {
  end_first(begun_);
  begun_ = 0;
  ended_ = 0;
}

}  // namespace shardwise::multinode
