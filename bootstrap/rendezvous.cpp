// Runs the rounds of a rendezvous, whatever carries their messages.
#include "bootstrap/rendezvous.hpp"

#include "net/route.hpp"

namespace shardwise::bootstrap {

std::vector<Rendezvous::Payload> Rendezvous::run_round(const Payload& own,
                                                       const FailureNote& failure) {
  JoinReply reply{.failure = failure, .payloads = std::vector<Payload>(member.size, own)};
  if (member.rank == 0) {
    try {
      await_messages(reply);
    } catch (const Error& error) {
      reply.failure = FailureNote::of(error.status(), error.what());
    }
    send_reply(reply);
  } else {
    await_reply(own, failure, reply);
  }
  if (reply.failure.status != Status{}) throw reply.failure.error();
  return std::move(reply.payloads);
}

void Rendezvous::await_messages(JoinReply& reply) {
  JoinTracker tracker(member);
  for (const Stopwatch waited; true; timeouts::kJoinPoll.sleep(waited.seconds())) {
    for (const JoinMessage& message : poll_messages()) {
      tracker.admit(message, place_);
      reply.payloads[message.rank] = message.payload;
      if (reply.failure.status == Status{}) reply.failure = message.failure;
    }
    if (tracker.absent().empty()) return;
    if (tracker.deadline().passed()) fail_absent(tracker.absent(), tracker.timeout());
    member.check_joining();
  }
}

// Rank 0 is told this rank's deadline, and at that time replies with who is missing. So this rank
// waits a little longer.
void Rendezvous::await_reply(const Payload& own, const FailureNote& failure, JoinReply& reply) {
  const Deadline deadline(member.timeout);
  const Stopwatch waited;
  while (!poll_reply({Hello::of(member, deadline), own, failure}, reply)) {
    if (waited.seconds() >= member.timeout + timeouts::kJoinExtra) fail_absent({0}, member.timeout);
    member.check_joining();
    timeouts::kJoinPoll.sleep(waited.seconds());
  }
}

void Rendezvous::fail_absent(const std::vector<int>& ranks, double timeout) const {
  fail(Status::kTimeout, name_ranks(ranks), " of ", member.size, " did not join ", place_,
       " within ", timeout, " s. ", explain_silence(),
       "Check that every rank was started, or raise ", name_timeout(timeout), ".");
}

std::vector<std::string> Rendezvous::share_text(const std::string& own,
                                                const FailureNote& failure) {
  struct Piece {
    // Whether more of the text follows.
    bool has_more;
    uint8_t length;
    std::array<char, sizeof(Payload) - 2> bytes;
  };
  std::vector<std::string> texts(member.size);
  std::string_view rest = own;
  for (bool has_more = true; has_more;) {
    Piece piece{};
    piece.length = rest.copy(piece.bytes.data(), piece.bytes.size());
    rest.remove_prefix(piece.length);
    piece.has_more = !rest.empty();
    const std::vector<Piece> pieces = share(piece, failure);
    for (int rank = 0; rank < member.size; ++rank) {
      const auto& bytes = pieces[rank].bytes;
      texts[rank] += std::string_view(bytes.data(), bytes.size()).substr(0, pieces[rank].length);
    }
    has_more = std::ranges::any_of(pieces, &Piece::has_more);
  }
  return texts;
}

std::function<net::Address()> Rendezvous::compare_routes(std::optional<net::HostPort> master) {
  std::array<char, sizeof(Payload)> name{};
  net::host_name().copy(name.data(), name.size() - 1);
  name = share(name)[0];
  name.back() = '\0';
  // Nothing need listen at the port, since a refusal is an answer too.
  if (!master) master = {.host = name.data(), .port = 1};
  const net::Address own = net::reachable_address(*master).value_or(net::Address());
  return [own, views = share(own)] { return net::outward_address(own, views); };
}

}  // namespace shardwise::bootstrap
