// How ranks that have no communicator yet tell each other a few bytes. Each sends rank 0 a card,
// and gets back all the cards, or the reason why the job cannot form.
#pragma once

#include <cstring>
#include <span>

#include "comm/failure_note.hpp"
#include "comm/join_tracker.hpp"
#include "comm/membership.hpp"
#include "comm/wire.hpp"
#include "net/address.hpp"

namespace shardwise::bootstrap {

class Rendezvous {
 public:
  using Payload = std::array<std::byte, 64>;
  struct Card : Hello {
    Payload payload;
    // Why this rank cannot take part, if it cannot.
    FailureNote excuse;
  };

  virtual ~Rendezvous() = default;

  // Collective. If any rank has an excuse, that is the error of all.
  template <class T>
  std::vector<T> share(const T& own, const FailureNote& excuse = {}) {
    static_assert(std::is_trivially_copyable_v<T> && sizeof(T) <= sizeof(Payload));
    Payload payload{};
    std::memcpy(payload.data(), &own, sizeof own);
    std::vector<T> all;
    for (const Payload& other : share_payload(payload, excuse)) {
      std::memcpy(static_cast<void*>(&all.emplace_back()), other.data(), sizeof own);
    }
    return all;
  }

  // Collective. Returns what gives this machine's address for the others, and may throw. Without a
  // `master`, rank 0's host name stands for one.
  std::function<net::Address()> compare_routes(std::optional<net::Endpoint> master);

 protected:
  struct Answer {
    FailureNote clip_result;
    // Has a place for each rank, which is filled if the verdict is no failure.
    std::vector<Payload> payloads;

    std::span<std::byte> table() { return std::as_writable_bytes(std::span(payloads)); }
  };

  // `place` tells a user where the ranks meet.
  Rendezvous(Membership membership, std::string place)
      : member(std::move(membership)), place_(std::move(place)) {}

  // On rank 0. `collect` gives the cards that have come since its last call, and does not wait.
  virtual std::vector<Card> collect() = 0;
  virtual void announce(Answer& answer) = 0;
  // On the others, until it returns true. It does not wait, and sends the card when it can.
  virtual bool ask(const Card& card, Answer& answer) = 0;
  // What is known of why rank 0 has not answered, as a sentence.
  virtual std::string trouble() const { return {}; }

  const Membership member;

 private:
  std::vector<Payload> share_payload(const Payload& own, const FailureNote& excuse);
  void gather(Answer& answer);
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

// The store that torchrun serves.
std::unique_ptr<Store> connect_to_torchrun(const net::Endpoint& endpoint, double timeout);

std::unique_ptr<Rendezvous> meet_in_store(const Membership& membership,
                                          std::unique_ptr<Store> store);
std::unique_ptr<Rendezvous> meet_on_wire(const Membership& membership,
                                         const std::shared_ptr<Wire>& wire);
// Rank 0 listens at `master` until all ranks have come. They must have the same `membership.job`
// and SHARDWISE_TOKEN.
std::unique_ptr<Rendezvous> meet_at_master(const Membership& membership,
                                           const net::Endpoint& master);

}  // namespace shardwise::bootstrap
