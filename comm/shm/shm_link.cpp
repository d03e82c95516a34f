// Hands notes and chunks of data from one rank to another, each under one flag.
#include "comm/shm/shm_link.hpp"

#include "kernels/host/loops.hpp"

namespace shardwise::shm {
namespace {

uint64_t observe(const std::atomic<uint64_t>& flag) { return flag.load(std::memory_order_acquire); }

// Returns the flag of an outbox that holds a receiver's chunk of a given number. It is never 0.
uint64_t address_of(int receiver, uint32_t chunk) { return (receiver + uint64_t{1}) << 32 | chunk; }

Outbox* find_outbox(RankSlot& slot, uint64_t address) {
  for (Outbox& box : slot.outboxes) {
    if (observe(box.address) == address) return &box;
  }
  return nullptr;
}

}  // namespace

void ShmLink::signal(int peer, std::atomic<uint64_t>& flag, uint64_t value) {
  flag.store(value, std::memory_order_release);
  doorbell(peer).wake_all();
}

bool ShmLink::put_note(int peer, const messages::Note& note) {
  NoteSlot& slot = group_.note_slot(group_.rank(), peer);
  if (observe(slot.is_full) != 0) return false;
  slot.note = note;
  signal(peer, slot.is_full, 1);
  return true;
}

bool ShmLink::take_note(int peer, messages::Note& note) {
  NoteSlot& slot = group_.note_slot(peer, group_.rank());
  if (observe(slot.is_full) == 0) return false;
  note = slot.note;
  signal(peer, slot.is_full, 0);
  return true;
}

size_t ShmLink::put_data(int peer, std::span<const std::byte> rest) {
  Outbox* box = find_outbox(group_.slot(group_.rank()), 0);
  if (box == nullptr) return 0;
  const size_t bytes = std::min(rest.size(), kOutboxBytes);
  host::copy(box->data.data(), rest.data(), bytes, host::Output::kToCache);
  signal(peer, box->address, address_of(peer, put_[peer]++));
  return bytes;
}

size_t ShmLink::take_data(int peer, std::span<std::byte> rest) {
  Outbox* box = find_outbox(group_.slot(peer), address_of(group_.rank(), taken_[peer]));
  if (box == nullptr) return 0;
  const size_t bytes = std::min(rest.size(), kOutboxBytes);
  host::copy(rest.data(), box->data.data(), bytes, host::output_for(rest.size()));
  ++taken_[peer];
  signal(peer, box->address, 0);
  return bytes;
}

void ShmLink::sleep(uint32_t ticket, double seconds) {
  if (const auto work = while_asleep.load()) work();
  doorbell(group_.rank()).sleep(ticket, seconds);
}

}  // namespace shardwise::shm
