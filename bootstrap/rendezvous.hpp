// How ranks that have no communicator yet tell each other a few bytes.
//
// A rendezvous is a series of rounds, each of which is an all-gather through rank 0. Every other
// rank sends it a JoinMessage, and gets a JoinReply with all ranks' payloads, or with the reason
// why the job cannot form. Rendezvous has the loops that wait, and their deadlines. A subclass only
// moves the messages: over sockets, through a store, or over a wire.
#pragma once

#include "comm/failure_note.hpp"
#include "comm/join_tracker.hpp"
#include "comm/wire.hpp"
#include "net/address.hpp"
#include "net/frame.hpp"

namespace shardwise::bootstrap {

class Rendezvous {
 public:
  virtual ~Rendezvous() = default;

  // Collective. Returns every rank's `own`, by rank. If any rank passes a `failure`, all throw it.
  template <class T>
  std::vector<T> share(const T& own, const FailureNote& failure = {}) {
    static_assert(std::is_trivially_copyable_v<T> && sizeof(T) <= sizeof(Payload));
    Payload payload{};
    std::memcpy(payload.data(), &own, sizeof own);
    std::vector<T> all;
    for (const Payload& other : run_round(payload, failure)) {
      std::memcpy(static_cast<void*>(&all.emplace_back()), other.data(), sizeof own);
    }
    return all;
  }

  // Collective. As `share`, for texts of any length. A long one takes several rounds.
  std::vector<std::string> share_text(const std::string& own, const FailureNote& failure);

  // Collective. Compares the addresses at which the ranks find `master`, or rank 0's host name if
  // there is none. Returns a function that chooses this machine's address from them. The choice may
  // fail, and is apart so that the caller can pass that on in its next round.
  std::function<net::Address()> compare_routes(std::optional<net::HostPort> master);

 protected:
  using Payload = std::array<std::byte, 64>;
  struct JoinMessage : Hello {
    Payload payload;
    // Why this rank cannot take part, if it cannot.
    FailureNote failure;
  };
  struct JoinReply {
    FailureNote failure;
    // By rank. They are valid only if there is no failure.
    std::vector<Payload> payloads;

    std::span<std::byte> table() { return std::as_writable_bytes(std::span(payloads)); }
  };

  // `place` tells a user where the ranks meet, as in "through the store".
  Rendezvous(Membership membership, std::string place)
      : member(std::move(membership)), place_(std::move(place)) {}

  // Returns, on rank 0, the messages that have come since the last call. It does not wait.
  virtual std::vector<JoinMessage> poll_messages() = 0;
  // Sends the reply from rank 0 to the ranks whose messages have come.
  virtual void send_reply(JoinReply& reply) = 0;
  // Sends another rank's message as soon as that is possible, and returns true once it has filled
  // in `reply`. It does not wait, and is called until then.
  virtual bool poll_reply(const JoinMessage& message, JoinReply& reply) = 0;
  // Returns a sentence on why rank 0 has not replied, if anything is known.
  virtual std::string explain_silence() const { return {}; }

  const Membership member;

 private:
  std::vector<Payload> run_round(const Payload& own, const FailureNote& failure);
  void await_messages(JoinReply& reply);
  void await_reply(const Payload& own, const FailureNote& failure, JoinReply& reply);
  [[noreturn]] void fail_absent(const std::vector<int>& ranks, double timeout) const;

  std::string place_;
};

// Keys that all ranks can read and write.
class Store {
 public:
  virtual ~Store() = default;
  // Replaces the key's value, if it has one.
  virtual void set(const std::string& key, std::span<const std::byte> value) = 0;
  // Returns false if the key is not set. Does not wait for it.
  virtual bool get(const std::string& key, std::span<std::byte> value) = 0;
};

// Connects to the store that torchrun serves.
std::unique_ptr<Store> connect_to_torchrun(const net::HostPort& host_port, double timeout);

std::unique_ptr<Rendezvous> store_rendezvous(const Membership& member,
                                             std::unique_ptr<Store> store);
std::unique_ptr<Rendezvous> wire_rendezvous(const Membership& member,
                                            const std::shared_ptr<Wire>& wire);
// Rank 0 listens at `master` until all ranks have come. They must have the same `member.job` and
// SHARDWISE_TOKEN.
std::unique_ptr<Rendezvous> master_rendezvous(const Membership& member,
                                              const net::HostPort& master);

}  // namespace shardwise::bootstrap
