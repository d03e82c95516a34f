// Keeps a rank's messages on a wire moving.
//
// A wire cannot always be made to let go of a message, so messages lie only in the courier's own
// memory. If one is abandoned that memory is never freed, and the caller's buffers are safe.
#pragma once

#include <atomic>

#include "comm/multinode/topology.hpp"

namespace shardwise::multinode {

class MessageQueue {
 public:
  using Then = std::function<void()>;
  // Is given the peers that are still awaited, and the seconds since any message was done.
  using Patrol = std::function<void(const std::vector<int>& awaited, double idle)>;

  // Outbox and inbox have `bytes` each.
  MessageQueue(std::shared_ptr<Wire> wire, std::vector<Contact> contacts, int rank, size_t bytes);
  ~MessageQueue();

  std::byte* outbox() const { return reinterpret_cast<std::byte*>(lines_.get()); }
  std::byte* inbox() const { return outbox() + bytes_; }

  // `then` runs when the message is done, and may start others. An empty message is nothing at all.
  void send(int peer, Channel lane, std::byte* data, size_t bytes, Then then = nullptr);
  void receive(int peer, Channel lane, std::byte* data, size_t bytes, Then then = nullptr);

  // Tests each message once. Returns whether any was done.
  bool advance();
  // Waits for all of them. `patrol` is called now and then, and gives up by throwing.
  void finish(const Patrol& patrol);
  void pause(double idle) { wire_->pause(idle); }

  // How many messages to and from `peer` are done. Any thread may ask.
  uint64_t done_with(int peer) const { return done_[peer]; }
  // Runs before the first message to or from a peer.
  std::function<void(int peer)> on_first_use = [](int /*peer*/) {};

 private:
  struct Pending {
    int peer;
    void* request;
    Then then;
  };
  struct alignas(64) Line {
    std::array<std::byte, 64> bytes;
  };

  void start(int peer, const Message& message, Then then);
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
