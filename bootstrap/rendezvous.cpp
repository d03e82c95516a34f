#include "bootstrap/rendezvous.hpp"

#include "net/route.hpp"

namespace shardwise::bootstrap {
namespace {

// Ranks that are there already are seen at once, and a long wait costs their store little.
void pause(const Stopwatch& waited) {
  std::this_thread::sleep_for(
      std::chrono::duration<double>(std::clamp(waited.seconds() / 10, 100e-6, 0.1)));
}

}  // namespace

std::vector<Rendezvous::Payload> Rendezvous::share_payload(const Payload& own,
                                                           const FailureNote& excuse) {
  Answer answer{excuse, std::vector<Payload>(member.size, own)};
  if (member.rank == 0) {
    try {
      gather(answer);
    } catch (const Error& error) {
      answer.clip_result = FailureNote::of(error.status(), error.what());
    }
    announce(answer);
  } else {
    const Deadline deadline(member.timeout);
    const Deadline patience(member.timeout + 1);  // Rank 0 reports at the deadline itself.
    for (const Stopwatch waited; !ask({Hello::of(member, deadline), own, excuse}, answer);
         pause(waited)) {
      if (patience.passed()) fail_absent({0}, member.timeout);
      member.patrol();
    }
  }
  if (answer.clip_result.status != Status{}) throw answer.clip_result.error();
  return std::move(answer.payloads);
}

std::function<net::Address()> Rendezvous::compare_routes(std::optional<net::Endpoint> master) {
  std::array<char, sizeof(Payload)> name{};
  net::host_name().copy(name.data(), name.size() - 1);
  name = share(name)[0];
  name.back() = '\0';
  // Nothing need listen at the port, since a refusal is an answer too.
  if (!master) master = {name.data(), 1};
  const net::Address own = net::reachable_address(*master).value_or(net::Address());
  return [own, views = share(own)] { return net::outward_address(own, views); };
}

void Rendezvous::gather(Answer& answer) {
  JoinTracker roll(member);
  for (const Stopwatch waited; true; pause(waited)) {
    for (const Card& card : collect()) {
      roll.admit(card, place_);
      answer.payloads[card.rank] = card.payload;
      if (answer.clip_result.status == Status{}) answer.clip_result = card.excuse;
    }
    if (roll.absent().empty()) return;
    if (roll.deadline().passed()) fail_absent(roll.absent(), roll.timeout());
    member.patrol();
  }
}

void Rendezvous::fail_absent(const std::vector<int>& ranks, double timeout) const {
  fail(Status::kTimeout, name_ranks(ranks), " of ", member.size, " did not join ", place_,
       " within ", timeout, " s. ", trouble(), "Check that every rank was started, or raise ",
       name_timeout(timeout), ".");
}

}  // namespace shardwise::bootstrap
