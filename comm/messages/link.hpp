// What carries a rank's sends and receives: shared memory, or a wire.
#pragma once

#include <span>

#include "comm/health.hpp"
#include "core/dtype.hpp"

namespace shardwise::messages {

// A step of the protocol in conversation.hpp.
struct Note {
  enum class Kind : uint8_t { kOffer, kAccept, kStart, kReceipt, kPropose, kConfirm, kWaiting };

  // Reads the sizeof(Note) bytes that a wire has brought. Throws if a field has no valid value.
  static Note parse(const std::byte* bytes);

  Kind kind;
  // Whether the note's author is the sender of the message, or its receiver.
  bool is_from_sender;
  // Whether an offer holds the whole message in `data`.
  bool has_data;
  Dtype dtype;
  // The number that the sender has given the message.
  uint64_t id;
  int64_t tag;
  uint64_t count;
  std::array<std::byte, 88> data;
};

// With each peer a link has two ordered streams in each direction: one of notes, and one of data.
// Only `sleep` waits. One thread at a time makes the other calls.
class Link {
 public:
  virtual ~Link() = default;

  // Returns false if there is no room for the note yet.
  virtual bool put_note(int peer, const Note& note) = 0;
  // Whether the last note would arrive even if this process ended now.
  virtual bool is_note_sent(int /*peer*/) { return true; }
  // Except while leaving, call it only if a note is sure to come, since a wire cannot always take a
  // receive back.
  virtual bool take_note(int peer, Note& note) = 0;

  // These move a first part of `rest`, which is all that is left of a message, and return its
  // bytes. That is 0 if the link has no room, or nothing has arrived.
  virtual size_t put_data(int peer, std::span<const std::byte> rest) = 0;
  virtual size_t take_data(int peer, std::span<std::byte> rest) = 0;

  // Makes progress on what has been put or asked for. Returns whether there was any.
  virtual bool advance() { return false; }
  // Whether nothing that was put for `peer` needs `advance` any more.
  virtual bool is_idle(int /*peer*/) { return true; }
  // Returns how `peer` has gone. If it has left in order, all that it sent has arrived by then.
  virtual std::optional<PeerExit> exit_of(int peer) = 0;

  // Whether `peer` wakes this rank when it puts or takes something. If not, it must be polled.
  virtual bool wakes(int peer) const = 0;
  // A thread that finds no work takes a ticket, looks for work once more, and then sleeps. The
  // sleep ends at once if there has been a wake-up since the ticket was taken.
  virtual uint32_t take_ticket() = 0;
  virtual void sleep(uint32_t ticket, double seconds) = 0;
  // Wakes this rank's sleeping threads.
  virtual void wake() = 0;
};

}  // namespace shardwise::messages
