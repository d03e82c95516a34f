// The layout of the start of the shared segment: a Header, and then a RankSlot for each rank.
// sw_comm_alloc memory follows them. Their size depends on no message's, and they start as zeros.
#pragma once

#include <atomic>

#include "comm/collective.hpp"
#include "comm/failure_note.hpp"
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
  alignas(8) std::array<std::byte, 104> tiny;

  Label label;
  alignas(kLinePair) std::array<std::byte, kMailboxBytes> large;

  std::byte* payload(size_t bytes) { return bytes <= tiny.size() ? tiny.data() : large.data(); }
};

// One chunk of a point-to-point send.
struct alignas(kLinePair) Outbox {
  // The receiver's rank plus 1, set by the sender. The receiver clears it.
  std::atomic<uint32_t> receiver;
  Dtype dtype;
  size_t count;
  std::array<std::byte, kOutboxBytes> data;
};

// One rank's part of the segment's start.
struct RankSlot {
  std::atomic<bool> left;
  // The inode of its PID namespace in the upper half, and its process id in the lower.
  std::atomic<uint64_t> process;
  alignas(kLinePair) History history;
  // Two are enough: a peer can be at most one round ahead of us.
  std::array<Mailbox, 2> mailboxes;
  std::array<Outbox, 2> outboxes;
};

// The state of the whole group.
struct alignas(kLinePair) Header {
  // The futex on which waiting ranks sleep. Its lowest bit is set while any rank sleeps.
  std::atomic<uint32_t> futex_word;
  alignas(kLinePair) std::atomic<bool> failed;
  // Set by the first rank to fail, which then writes the next two fields and sets `failed`.
  std::atomic<bool> failure_claimed;
  // The number of the collective that the failing rank had reached.
  uint64_t failed_in;
  FailureNote failure;
};

constexpr size_t header_bytes(int ranks) { return sizeof(Header) + ranks * sizeof(RankSlot); }

}  // namespace shardwise::shm
