// The start of the segment: everything but sw_comm_alloc memory. Its size does not depend on any
// message's, and all zeros is its first state.
#pragma once

#include <atomic>

#include "comm/collective.hpp"
#include "comm/failure_note.hpp"
#include "comm/shm/history.hpp"

namespace shardwise::shm {

// Staged data should still be in the cache when a peer reads it.
constexpr size_t kMailboxBytes = size_t{256} << 10;
constexpr size_t kOutboxBytes = size_t{64} << 10;
// Two cache lines, since processors fetch them in pairs.
constexpr size_t kApart = 128;

using Label = std::array<char, 320>;

// The collective that a rank says it is in.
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

// What a rank posts for all others in one round.
struct alignas(kApart) Mailbox {
  // A tiny message arrives in the same cache line as its flag, or in the one fetched with that.
  std::atomic<uint32_t> round;
  uint32_t label_hash;
  Signature signature;
  alignas(8) std::array<std::byte, 104> tiny;

  Label label;
  alignas(kApart) std::array<std::byte, kMailboxBytes> large;

  std::byte* payload(size_t bytes) { return bytes <= tiny.size() ? tiny.data() : large.data(); }
};

// A chunk of a send.
struct alignas(kApart) Outbox {
  // The receiver's rank plus 1, set by the sender. The receiver clears it.
  std::atomic<uint32_t> addressee;
  Dtype dtype;
  size_t count;
  std::array<std::byte, kOutboxBytes> data;
};

struct RankSlot {
  std::atomic<bool> left;
  std::atomic<uint64_t> process;
  alignas(kApart) History history;
  // Two are enough: a peer can be at most one round ahead of us.
  std::array<Mailbox, 2> mailboxes;
  std::array<Outbox, 2> outboxes;
};

// Followed by a Seat for each rank.
struct alignas(kApart) Board {
  // A futex. Its lowest bit says that somebody sleeps on it.
  std::atomic<uint32_t> bell;
  alignas(kApart) std::atomic<bool> failed;
  std::atomic<bool> failure_claimed;
  // The collective that the failing rank had come to.
  uint64_t failed_in;
  FailureNote failure;
};

constexpr size_t board_bytes(int ranks) { return sizeof(Board) + ranks * sizeof(RankSlot); }

}  // namespace shardwise::shm
