// Carries sends and receives through shared memory.
//
// Each ordered pair of ranks has a slot for one note. Data goes through the sender's two outboxes,
// which it fills in turn while the receiver empties them, so the two copies of a message overlap.
// One pair of outboxes serves all peers, since data is put only for a receiver that is taking it.
#pragma once

#include "comm/shm/group.hpp"

namespace shardwise::shm {

// Its peers are numbered as in the group.
class ShmLink final : public messages::Link {
 public:
  explicit ShmLink(Group& group) : group_(group), put_(group.size()), taken_(group.size()) {}

  bool put_note(int peer, const messages::Note& note) override;
  bool take_note(int peer, messages::Note& note) override;
  size_t put_data(int peer, std::span<const std::byte> rest) override;
  size_t take_data(int peer, std::span<std::byte> rest) override;
  std::optional<PeerExit> exit_of(int peer) override { return group_.exit_of(peer); }

  bool wakes(int /*peer*/) const override { return true; }
  uint32_t take_ticket() override { return doorbell(group_.rank()).take_ticket(); }
  void sleep(uint32_t ticket, double seconds) override;
  void wake() override { doorbell(group_.rank()).wake_all(); }

 private:
  Futex& doorbell(int rank) const { return group_.slot(rank).doorbell; }
  // Stores `value` in a flag that `peer` reads, and wakes that peer.
  void signal(int peer, std::atomic<uint64_t>& flag, uint64_t value);

  Group& group_;
  // By peer: how many chunks this rank has put for it, and taken from it.
  std::vector<uint32_t> put_;
  std::vector<uint32_t> taken_;
};

}  // namespace shardwise::shm
