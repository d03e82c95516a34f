// The cards go through a store. Rank 0 draws a number for each round, and all other keys carry it,
// so that those of earlier communicators and of earlier attempts are never mistaken for today's.
#include <utility>

#include "bootstrap/rendezvous.hpp"
#include "net/frame.hpp"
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

  std::vector<Card> collect() override {
    if (round_ == 0) {
      round_ = net::Token::random().id() | 1;
      absent_ = all_ranks(member.size);
      absent_.erase(absent_.begin());
      store_->set(key("round"), bytes_of(round_));
    }
    std::vector<Card> cards;
    std::erase_if(absent_, [&](int rank) {
      Card card{};
      if (!store_->get(key(cat(rank), round_), bytes_of(card))) return false;
      cards.push_back(card);
      return true;
    });
    return cards;
  }

  void announce(Answer& answer) override {
    const uint64_t round = std::exchange(round_, 0);
    store_->set(key("table", round), answer.table());
    store_->set(key("verdict", round), bytes_of(answer.clip_result));
  }

  bool ask(const Card& card, Answer& answer) override {
    // Read first: if rank 0 has begun another round, the verdict on ours is there by now.
    uint64_t latest = 0;
    store_->get(key("round"), bytes_of(latest));
    if (round_ != 0 && store_->get(key("verdict", round_), bytes_of(answer.clip_result))) {
      const uint64_t round = std::exchange(round_, 0);
      return answer.clip_result.status != Status{} ||
             store_->get(key("table", round), answer.table());
    }
    FailureNote old;
    if (latest == 0 || latest == round_ || store_->get(key("verdict", latest), bytes_of(old))) {
      return false;
    }
    round_ = latest;
    store_->set(key(cat(member.rank), round_), std::as_bytes(std::span(&card, 1)));
    return false;
  }

  std::unique_ptr<Store> store_;
  // The round that this rank is in, or 0.
  uint64_t round_ = 0;
  std::vector<int> absent_;
};

}  // namespace

std::unique_ptr<Rendezvous> meet_in_store(const Membership& membership,
                                          std::unique_ptr<Store> store) {
  return std::make_unique<StoreRendezvous>(membership, std::move(store));
}

}  // namespace shardwise::bootstrap
