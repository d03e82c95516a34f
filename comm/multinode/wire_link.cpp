// Copies notes and chunks of data to and from the messages of a wire.
#include "comm/multinode/wire_link.hpp"

namespace shardwise::multinode {

WireLink::WireLink(ControlPlane& control, int rank, size_t chunk_bytes)
    : control_(control),
      queue_(control.link_queue()),
      machines_(control.machines()),
      machine_(machines_.of(rank)),
      chunk_bytes_(chunk_bytes),
      local_(control.group()),
      peers_(machines_.ranks()) {}

bool WireLink::put_note(int peer, const messages::Note& note) {
  if (is_local(peer)) return local_.put_note(machines_.local_rank(peer), note);
  Peer& state = peers_[peer];
  if (std::exchange(state.is_sending_note, true)) return false;
  std::byte* message = note_in(queue_.outbox(), peer);
  std::memcpy(message, &note, sizeof note);
  queue_.send(peer, Channel::kNote, message, sizeof note,
              [&state] { state.is_sending_note = false; });
  return true;
}

bool WireLink::take_note(int peer, messages::Note& note) {
  if (is_local(peer)) return local_.take_note(machines_.local_rank(peer), note);
  Peer& state = peers_[peer];
  std::byte* message = note_in(queue_.inbox(), peer);
  if (!std::exchange(state.is_listening, true)) {
    queue_.receive(peer, Channel::kNote, message, sizeof note, [&state] { state.has_note = true; });
  }
  if (!std::exchange(state.has_note, false)) return false;
  state.is_listening = false;
  note = messages::Note::parse(message);
  return true;
}

size_t WireLink::put_data(int peer, std::span<const std::byte> rest) {
  if (is_local(peer)) return local_.put_data(machines_.local_rank(peer), rest);
  Peer& state = peers_[peer];
  const int slot = static_cast<int>(state.put % kChunksInFlight);
  if (std::exchange(state.is_sending_chunk[slot], true)) return 0;
  ++state.put;
  const size_t bytes = std::min(rest.size(), chunk_bytes_);
  std::byte* message = chunk_in(queue_.outbox(), peer, slot);
  std::memcpy(message, rest.data(), bytes);
  queue_.send(peer, chunk_channel(slot), message, bytes,
              [&state, slot] { state.is_sending_chunk[slot] = false; });
  return bytes;
}

size_t WireLink::take_data(int peer, std::span<std::byte> rest) {
  if (is_local(peer)) return local_.take_data(machines_.local_rank(peer), rest);
  Peer& state = peers_[peer];
  for (; state.asked < state.taken + kChunksInFlight; ++state.asked) {
    const size_t offset = (state.asked - state.taken) * chunk_bytes_;
    if (offset >= rest.size()) break;
    const int slot = static_cast<int>(state.asked % kChunksInFlight);
    queue_.receive(peer, chunk_channel(slot), chunk_in(queue_.inbox(), peer, slot),
                   std::min(rest.size() - offset, chunk_bytes_),
                   [&state, slot] { state.has_chunk[slot] = true; });
  }
  const int slot = static_cast<int>(state.taken % kChunksInFlight);
  if (!std::exchange(state.has_chunk[slot], false)) return 0;
  ++state.taken;
  const size_t bytes = std::min(rest.size(), chunk_bytes_);
  std::memcpy(rest.data(), chunk_in(queue_.inbox(), peer, slot), bytes);
  return bytes;
}

bool WireLink::is_idle(int peer) {
  const Peer& state = peers_[peer];
  return !state.is_sending_note && std::ranges::none_of(state.is_sending_chunk, std::identity());
}

std::optional<PeerExit> WireLink::exit_of(int peer) {
  if (is_local(peer)) return local_.exit_of(machines_.local_rank(peer));
  return control_.exit_from_link(peer);
}

}  // namespace shardwise::multinode
