// Carries the sends and receives of a communicator that spans machines: through shared memory to
// the ranks of this machine, and over the wire to the rest.
//
// On the wire each peer has room of its own, for one note and two chunks of data in each direction.
// Room that peers shared could fill up in a cycle of ranks that all wait for each other.
#pragma once

#include "comm/multinode/control_plane.hpp"
#include "comm/shm/shm_link.hpp"

namespace shardwise::multinode {

class WireLink final : public messages::Link {
 public:
  // The size of the outbox, and of the inbox, of the control plane's `link_queue`.
  static size_t box_bytes(int ranks, size_t chunk_bytes) { return ranks * room(chunk_bytes); }

  WireLink(ControlPlane& control, int rank, size_t chunk_bytes);

  bool put_note(int peer, const messages::Note& note) override;
  bool is_note_sent(int peer) override { return !peers_[peer].is_sending_note; }
  bool take_note(int peer, messages::Note& note) override;
  size_t put_data(int peer, std::span<const std::byte> rest) override;
  size_t take_data(int peer, std::span<std::byte> rest) override;
  bool advance() override { return queue_.advance(); }
  bool is_idle(int peer) override;
  std::optional<PeerExit> exit_of(int peer) override;

  bool wakes(int peer) const override { return is_local(peer); }
  uint32_t take_ticket() override { return local_.take_ticket(); }
  void sleep(uint32_t ticket, double seconds) override { local_.sleep(ticket, seconds); }
  void wake() override { local_.wake(); }

 private:
  static constexpr size_t kNoteRoom = round_up(sizeof(messages::Note), 64);
  static size_t room(size_t chunk_bytes) { return kNoteRoom + kChunksInFlight * chunk_bytes; }

  struct Peer {
    bool is_sending_note = false;
    bool is_listening = false;
    bool has_note = false;
    // How many chunks have been put, asked for and taken. Chunk `n` uses slot n % kChunksInFlight.
    size_t put = 0;
    size_t asked = 0;
    size_t taken = 0;
    std::array<bool, kChunksInFlight> is_sending_chunk = {};
    std::array<bool, kChunksInFlight> has_chunk = {};
  };

  bool is_local(int peer) const { return machines_.of(peer) == machine_; }
  std::byte* note_in(std::byte* box, int peer) const { return box + peer * room(chunk_bytes_); }
  std::byte* chunk_in(std::byte* box, int peer, int slot) const {
    return note_in(box, peer) + kNoteRoom + slot * chunk_bytes_;
  }

  ControlPlane& control_;
  MessageQueue& queue_;
  const Machines& machines_;
  int machine_;
  size_t chunk_bytes_;
  shm::ShmLink local_;
  std::vector<Peer> peers_;
};

}  // namespace shardwise::multinode
