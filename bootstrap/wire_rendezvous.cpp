// A rendezvous over a wire that the ranks have already: MPI's, or a framework's.
//
// The reply is two messages. Its failure goes first and alone, since a rank that expects another
// number of ranks has the wrong room for the payloads. Those follow only if there is no failure.
#include "bootstrap/rendezvous.hpp"
#include "comm/multinode/message_queue.hpp"

namespace shardwise::bootstrap {
namespace {

constexpr multinode::Channel kChannel = multinode::Channel::kAgreement;

std::vector<multinode::Contact> contacts_of(int size) {
  std::vector<multinode::Contact> contacts(size);
  for (int rank = 0; rank < size; ++rank) contacts[rank].wire_rank = rank;
  return contacts;
}

class WireRendezvous final : public Rendezvous {
 public:
  WireRendezvous(const Membership& membership, const std::shared_ptr<Wire>& wire)
      : Rendezvous(membership, cat("over ", wire->name())),
        queue_(wire, contacts_of(member.size), member.rank,
               sizeof(FailureNote) + member.size * sizeof(JoinMessage)) {}

 private:
  std::vector<JoinMessage> poll_messages() override {
    for (int rank = 1; rank < member.size && !is_in_round_; ++rank) {
      std::byte* data = queue_.inbox() + rank * sizeof(JoinMessage);
      queue_.receive(rank, kChannel, data, sizeof(JoinMessage), [this, rank, data] {
        std::memcpy(&messages_.emplace_back(), data, sizeof(JoinMessage));
        joined_.push_back(rank);
      });
    }
    is_in_round_ = true;
    queue_.advance();
    return std::exchange(messages_, {});
  }

  void send_reply(JoinReply& reply) override {
    std::byte* failure = queue_.outbox();
    std::byte* table = failure + sizeof(FailureNote);
    const size_t table_bytes = reply.failure.status == Status{} ? reply.table().size() : 0;
    std::memcpy(failure, &reply.failure, sizeof(FailureNote));
    std::memcpy(table, reply.table().data(), table_bytes);
    size_t unsent = joined_.size();
    for (const int rank : std::exchange(joined_, {})) {
      queue_.send(rank, kChannel, failure, sizeof(FailureNote), [=, this, &unsent] {
        --unsent;
        queue_.send(rank, kChannel, table, table_bytes);
      });
    }
    is_in_round_ = false;
    if (table_bytes == 0) {  // The queue cannot finish: absent ranks' messages will never come.
      const Deadline deadline(timeouts::kJoinFailureFlush);
      while (unsent > 0 && !deadline.passed()) queue_.advance();
      return;
    }
    queue_.finish([&](const std::vector<int>& awaited, double idle) {
      if (idle < member.timeout) return;
      fail(Status::kTimeout, name_ranks(awaited), " stalled while the job formed");
    });
  }

  bool poll_reply(const JoinMessage& message, JoinReply& reply) override {
    if (!std::exchange(is_in_round_, true)) {
      std::memcpy(queue_.outbox(), &message, sizeof message);
      queue_.send(0, kChannel, queue_.outbox(), sizeof message, [&] { receive_reply(reply); });
    }
    queue_.advance();
    return !is_in_round_;
  }

  void receive_reply(JoinReply& reply) {
    queue_.receive(0, kChannel, queue_.inbox(), sizeof(FailureNote), [&] {
      std::memcpy(&reply.failure, queue_.inbox(), sizeof(FailureNote));
      is_in_round_ = reply.failure.status == Status{};
      if (!is_in_round_) return;
      queue_.receive(0, kChannel, queue_.inbox(), reply.table().size(), [&] {
        std::memcpy(reply.table().data(), queue_.inbox(), reply.table().size());
        is_in_round_ = false;
      });
    });
  }

  multinode::MessageQueue queue_;
  bool is_in_round_ = false;
  // On rank 0: the messages that have not been polled yet, and the senders of all in this round.
  std::vector<JoinMessage> messages_;
  std::vector<int> joined_;
};

}  // namespace

std::unique_ptr<Rendezvous> wire_rendezvous(const Membership& member,
                                            const std::shared_ptr<Wire>& wire) {
  return std::make_unique<WireRendezvous>(member, wire);
}

}  // namespace shardwise::bootstrap
