// The cards go over a wire that the ranks have already: MPI's, or a framework's.
#include <utility>

#include "bootstrap/rendezvous.hpp"
#include "comm/multinode/message_queue.hpp"

namespace shardwise::bootstrap {
namespace {

constexpr multinode::Channel kLane = multinode::Channel::kCollective;

std::vector<multinode::Contact> contacts_of(int size) {
  std::vector<multinode::Contact> contacts(size);
  for (int rank = 0; rank < size; ++rank) contacts[rank].peer = rank;
  return contacts;
}

class WireRendezvous final : public Rendezvous {
 public:
  WireRendezvous(const Membership& membership, const std::shared_ptr<Wire>& wire)
      : Rendezvous(membership, cat("over ", wire->name())),
        queue_(wire, contacts_of(member.size), member.rank,
               sizeof(FailureNote) + member.size * sizeof(Card)) {}

 private:
  std::vector<Card> collect() override {
    if (!std::exchange(has_begun_, true)) {
      for (int rank = 1; rank < member.size; ++rank) {
        std::byte* data = queue_.inbox() + rank * sizeof(Card);
        queue_.receive(rank, kLane, data, sizeof(Card), [this, rank, data] {
          std::memcpy(&cards_.emplace_back(), data, sizeof(Card));
          guests_.push_back(rank);
        });
      }
    }
    queue_.advance();
    return std::exchange(cards_, {});
  }

  // The verdict goes first and alone, since a rank that expects another size has other room.
  void announce(Answer& answer) override {
    std::byte* clip_result = queue_.outbox();
    std::byte* table = clip_result + sizeof(FailureNote);
    const size_t table_bytes = answer.clip_result.status == Status{} ? answer.table().size() : 0;
    std::memcpy(clip_result, &answer.clip_result, sizeof(FailureNote));
    std::memcpy(table, answer.table().data(), table_bytes);
    size_t unsent = guests_.size();
    for (const int guest : std::exchange(guests_, {})) {
      queue_.send(guest, kLane, clip_result, sizeof(FailureNote), [=, this, &unsent] {
        --unsent;
        queue_.send(guest, kLane, table, table_bytes);
      });
    }
    has_begun_ = false;
    // After a failure the cards of the absent never come.
    for (const Deadline patience(1); table_bytes == 0 && unsent > 0 && !patience.passed();) {
      queue_.advance();
    }
    if (table_bytes == 0) return;
    queue_.finish([&](const std::vector<int>& awaited, double idle) {
      if (idle < member.timeout) return;
      fail(Status::kTimeout, name_ranks(awaited), " stalled while the job formed");
    });
  }

  bool ask(const Card& card, Answer& answer) override {
    if (!std::exchange(has_begun_, true)) {
      std::memcpy(queue_.outbox(), &card, sizeof card);
      queue_.send(0, kLane, queue_.outbox(), sizeof card, [&] { await_verdict(answer); });
    }
    queue_.advance();
    return !has_begun_;
  }

  void await_verdict(Answer& answer) {
    queue_.receive(0, kLane, queue_.inbox(), sizeof(FailureNote), [&] {
      std::memcpy(&answer.clip_result, queue_.inbox(), sizeof(FailureNote));
      has_begun_ = answer.clip_result.status == Status{};
      if (!has_begun_) return;
      queue_.receive(0, kLane, queue_.inbox(), answer.table().size(), [&] {
        std::memcpy(answer.table().data(), queue_.inbox(), answer.table().size());
        has_begun_ = false;
      });
    });
  }

  multinode::MessageQueue queue_;
  bool has_begun_ = false;
  std::vector<Card> cards_;
  std::vector<int> guests_;
};

}  // namespace

std::unique_ptr<Rendezvous> meet_on_wire(const Membership& membership,
                                         const std::shared_ptr<Wire>& wire) {
  return std::make_unique<WireRendezvous>(membership, wire);
}

}  // namespace shardwise::bootstrap
