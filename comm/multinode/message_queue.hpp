// A rank's unfinished messages on a wire, and the loop that waits for them.
//
// A wire cannot always be made to let go of a message, so messages lie only in the queue's own
// outbox and inbox. If one is abandoned that memory is never freed, and the caller's buffers are
// safe.
#pragma once

#include <cstring>

#include "comm/multinode/topology.hpp"

namespace shardwise::multinode {

// The longest message of a collective or a send. sw_transport promises 4 MiB at most.
constexpr size_t kMaxMessageBytes = size_t{1} << 20;

// Copies to or from a message, unless there is nothing to copy or the bytes are in place already.
inline void copy_bytes(void* to, const void* from, size_t bytes) {
  if (bytes > 0 && to != from) std::memcpy(to, from, bytes);
}

class MessageQueue {
 public:
  using Continuation = std::function<void()>;
  // Is called now and then during a wait, with the peers that are still awaited and the seconds
  // since any message was done. It ends the wait by throwing.
  using Poll = std::function<void(const std::vector<int>& awaited, double idle)>;

  // The outbox and the inbox have `bytes` each.
  MessageQueue(std::shared_ptr<Wire> wire, std::vector<Contact> contacts, int rank, size_t bytes);
  ~MessageQueue();

  std::byte* outbox() const { return reinterpret_cast<std::byte*>(lines_.get()); }
  std::byte* inbox() const { return outbox() + bytes_; }
  size_t box_bytes() const { return bytes_; }
  bool allows_shorter_sends() const { return wire_->allows_shorter_sends(); }

  // Start a message. `then` runs when it is done, and may start others. An empty message is
  // skipped, and so is its `then`.
  void send(int peer, Channel channel, std::byte* data, size_t bytes, Continuation then = nullptr);
  void receive(int peer, Channel channel, std::byte* data, size_t bytes,
               Continuation then = nullptr);

  // Drives the wire and tests each message, without waiting. Returns whether any was done.
  bool advance();
  // Waits until the messages of a channel are done, or else all. The others make progress too.
  void finish(const Poll& poll, std::optional<Channel> channel = std::nullopt);

  // How many messages to and from `peer` are done. Any thread may ask.
  uint64_t done_with(int peer) const { return done_[peer]; }
  // Runs before the first message to or from a peer.
  std::function<void(int peer)> on_first_use = [](int /*peer*/) {};

 private:
  struct Pending {
    int peer;
    Channel channel;
    void* request;
    Continuation then;
  };
  struct alignas(64) Line {
    std::array<std::byte, 64> bytes;
  };

  void start(Message message, Channel channel, Continuation then);
  bool test_all();
  template <class Call>
  auto with_peer(int peer, const Call& call);

  std::shared_ptr<Wire> wire_;
  std::vector<Contact> contacts_;
  int rank_;
  size_t bytes_;
  std::unique_ptr<Line[]> lines_;
  std::vector<Pending> pending_;
  std::vector<std::atomic<uint64_t>> done_;
};

}  // namespace shardwise::multinode
