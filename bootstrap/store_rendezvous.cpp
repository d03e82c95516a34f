// A rendezvous through a store.
//
// A store outlives communicators, and under torchrun even attempts at a job. So rank 0 draws a
// random number for each round and sets it as "round", and all other keys carry that number. A rank
// sets its message under the latest round that has no reply yet, and again if rank 0 begins
// another. Rank 0 sets the payloads as "table", and last its reply's failure, if only an empty one,
// as "outcome".
#include "bootstrap/rendezvous.hpp"
#include "net/token.hpp"

namespace shardwise::bootstrap {
namespace {

using net::bytes_of;

class StoreRendezvous final : public Rendezvous {
 public:
  StoreRendezvous(const Membership& membership, std::unique_ptr<Store> store)
      : Rendezvous(membership, "through the store"), store_(std::move(store)) {}

 private:
  std::string key(std::string_view what) const { return cat("shardwise/", member.job, "/", what); }
  std::string key(std::string_view what, uint64_t round) const {
    return key(cat(round, "/", what));
  }

  std::vector<JoinMessage> poll_messages() override {
    if (round_ == 0) {
      round_ = net::Token::random().id() | 1;
      absent_ = all_ranks(member.size);
      absent_.erase(absent_.begin());
      store_->set(key("round"), bytes_of(round_));
    }
    std::vector<JoinMessage> messages;
    std::erase_if(absent_, [&](int rank) {
      JoinMessage message{};
      if (!store_->get(key(cat(rank), round_), bytes_of(message))) return false;
      messages.push_back(message);
      return true;
    });
    return messages;
  }

  void send_reply(JoinReply& reply) override {
    const uint64_t round = std::exchange(round_, 0);
    store_->set(key("table", round), reply.table());
    store_->set(key("outcome", round), bytes_of(reply.failure));
  }

  bool poll_reply(const JoinMessage& message, JoinReply& reply) override {
    // Read first: if rank 0 has begun another round, the reply to this rank's is there by now.
    uint64_t latest = 0;
    store_->get(key("round"), bytes_of(latest));
    if (round_ != 0 && store_->get(key("outcome", round_), bytes_of(reply.failure))) {
      const uint64_t round = std::exchange(round_, 0);
      return reply.failure.status != Status{} || store_->get(key("table", round), reply.table());
    }
    FailureNote old;
    if (latest == 0 || latest == round_ || store_->get(key("outcome", latest), bytes_of(old))) {
      return false;
    }
    round_ = latest;
    store_->set(key(cat(member.rank), round_), std::as_bytes(std::span(&message, 1)));
    return false;
  }

  std::unique_ptr<Store> store_;
  // The round that this rank is in, or 0.
  uint64_t round_ = 0;
  // On rank 0: the ranks whose messages have yet to come.
  std::vector<int> absent_;
};

}  // namespace

std::unique_ptr<Rendezvous> store_rendezvous(const Membership& member,
                                             std::unique_ptr<Store> store) {
  return std::make_unique<StoreRendezvous>(member, std::move(store));
}

}  // namespace shardwise::bootstrap
