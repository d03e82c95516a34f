// The layout of the start of the shared segment: a Header, a RankSlot for each rank, and a NoteSlot
// for each ordered pair. sw_comm_alloc memory follows them. Their size depends on no message's, and
// they start as zeros.
#pragma once

#include <atomic>

#include "comm/collective.hpp"
#include "comm/failure_note.hpp"
#include "comm/messages/link.hpp"
#include "comm/shm/futex.hpp"
#include "comm/shm/history.hpp"

namespace shardwise::shm {

// These are small enough for staged data to be still in the cache when a peer reads it.
constexpr size_t kMailboxBytes = size_t{256} << 10;
constexpr size_t kOutboxBytes = size_t{64} << 10;
// Data that different ranks write is two cache lines apart, since processors fetch lines in pairs.
constexpr size_t kLinePair = 128;

using Label = std::array<char, 320>;

// What the ranks compare of a collective: its arguments, and its label.
struct CallSignature {
  uint64_t label_hash;
  Signature signature;
  Label label;

  bool agrees_with(const CallSignature& other) const {
    return signature == other.signature && label_hash == other.label_hash;
  }
  std::string describe() const {
    if (label_hash == 0) return signature.describe();
    return {label.begin(), std::find(label.begin(), label.end(), '\0')};
  }
};

// What a rank publishes to all others in one round.
struct alignas(kLinePair) Mailbox {
  // The flag that ends a round. A tiny message shares its pair of cache lines, and arrives with it.
  std::atomic<uint32_t> round;
  uint32_t label_hash;
  Signature signature;
  alignas(8) std::array<std::byte, 96> tiny;

  Label label;
  alignas(kLinePair) std::array<std::byte, kMailboxBytes> large;

  std::byte* payload(size_t bytes) { return bytes <= tiny.size() ? tiny.data() : large.data(); }
};

// One chunk of a send.
struct alignas(kLinePair) Outbox {
  // Who is to take it, and which of that rank's chunks it is. The receiver sets it back to 0.
  std::atomic<uint64_t> address;
  alignas(kLinePair) std::array<std::byte, kOutboxBytes> data;
};

// The next note from one rank to another.
struct alignas(kLinePair) NoteSlot {
  std::atomic<uint64_t> is_full;
  messages::Note note;
};
static_assert(sizeof(NoteSlot) == kLinePair);

// One rank's part of the segment's start.
struct RankSlot {
  std::atomic<bool> left;
  // The inode of its PID namespace in the upper half, and its process id in the lower.
  std::atomic<uint64_t> process;
  // Where the rank sleeps while it waits for sends and receives.
  alignas(kLinePair) Futex doorbell;
  alignas(kLinePair) History history;
  PassLog passes;
  // Two are enough: a peer can be at most one round ahead of us.
  std::array<Mailbox, 2> mailboxes;
  std::array<Outbox, 2> outboxes;
};

// The state of the whole group.
struct alignas(kLinePair) Header {
  // Where the ranks sleep while they wait in a barrier.
  Futex sleepers;
  alignas(kLinePair) std::atomic<bool> failed;
  // Set by the first rank to fail, which then writes the next two fields and sets `failed`.
  std::atomic<bool> failure_claimed;
  // The number of the collective that the failing rank had reached.
  uint64_t failed_in;
  FailureNote failure;
};

constexpr size_t header_bytes(int ranks) {
  return sizeof(Header) + ranks * (sizeof(RankSlot) + ranks * sizeof(NoteSlot));
}

}  // namespace shardwise::shm
