// The cards go over a wire that the ranks have already: MPI's, or a framework's.
#include <utility>

#include "comm/cluster/courier.hpp"
#include "comm/launch/rendezvous.hpp"

namespace shardwise::launch {
namespace {

constexpr cluster::Lane kLane = cluster::Lane::kCollective;

std::vector<cluster::Contact> contacts_of(int size) {
  std::vector<cluster::Contact> contacts(size);
  for (int rank = 0; rank < size; ++rank) contacts[rank].peer = rank;
  return contacts;
}

class WireRendezvous final : public Rendezvous {
 public:
  WireRendezvous(const Membership& membership, const std::shared_ptr<Wire>& wire)
      : Rendezvous(membership, cat("over ", wire->name())),
        courier_(wire, contacts_of(member.size), member.rank,
                 sizeof(FailureNote) + member.size * sizeof(Card)) {}

 private:
  std::vector<Card> collect() override {
    if (!std::exchange(has_begun_, true)) {
      for (int rank = 1; rank < member.size; ++rank) {
        std::byte* data = courier_.inbox() + rank * sizeof(Card);
        courier_.receive(rank, kLane, data, sizeof(Card), [this, rank, data] {
          std::memcpy(&cards_.emplace_back(), data, sizeof(Card));
          guests_.push_back(rank);
        });
      }
    }
    courier_.advance();
    return std::exchange(cards_, {});
  }

  // The verdict goes first and alone, since a rank that expects another size has other room.
  void announce(Answer& answer) override {
    std::byte* verdict = courier_.outbox();
    std::byte* table = verdict + sizeof(FailureNote);
    const size_t table_bytes = answer.verdict.status == Status{} ? answer.table().size() : 0;
    std::memcpy(verdict, &answer.verdict, sizeof(FailureNote));
    std::memcpy(table, answer.table().data(), table_bytes);
    size_t unsent = guests_.size();
    for (const int guest : std::exchange(guests_, {})) {
      courier_.send(guest, kLane, verdict, sizeof(FailureNote), [=, this, &unsent] {
        --unsent;
        courier_.send(guest, kLane, table, table_bytes);
      });
    }
    has_begun_ = false;
    // After a failure the cards of the absent never come.
    for (const Deadline patience(1); table_bytes == 0 && unsent > 0 && !patience.passed();) {
      courier_.advance();
    }
    if (table_bytes == 0) return;
    courier_.finish([&](const std::vector<int>& awaited, double idle) {
      if (idle < member.timeout) return;
      fail(Status::kTimeout, name_ranks(awaited), " stalled while the job formed");
    });
  }

  bool ask(const Card& card, Answer& answer) override {
    if (!std::exchange(has_begun_, true)) {
      std::memcpy(courier_.outbox(), &card, sizeof card);
      courier_.send(0, kLane, courier_.outbox(), sizeof card, [&] { await_verdict(answer); });
    }
    courier_.advance();
    return !has_begun_;
  }

  void await_verdict(Answer& answer) {
    courier_.receive(0, kLane, courier_.inbox(), sizeof(FailureNote), [&] {
      std::memcpy(&answer.verdict, courier_.inbox(), sizeof(FailureNote));
      has_begun_ = answer.verdict.status == Status{};
      if (!has_begun_) return;
      courier_.receive(0, kLane, courier_.inbox(), answer.table().size(), [&] {
        std::memcpy(answer.table().data(), courier_.inbox(), answer.table().size());
        has_begun_ = false;
      });
    });
  }

  cluster::Courier courier_;
  bool has_begun_ = false;
  std::vector<Card> cards_;
  std::vector<int> guests_;
};

}  // namespace

std::unique_ptr<Rendezvous> meet_on_wire(const Membership& membership,
                                         const std::shared_ptr<Wire>& wire) {
  return std::make_unique<WireRendezvous>(membership, wire);
}

}  // namespace shardwise::launch
