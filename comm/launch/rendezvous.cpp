#include "comm/launch/rendezvous.hpp"

#include "core/hash.hpp"

namespace shardwise::launch {
namespace {

constexpr uint64_t kVersion = fingerprint(SHARDWISE_VERSION);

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
      answer.verdict = FailureNote::of(error.status(), error.what());
    }
    announce(answer);
  } else {
    const Deadline deadline(member.timeout);
    const Deadline patience(member.timeout + 1);  // Rank 0 reports at the deadline itself.
    for (const Stopwatch waited; !ask({kVersion, member.rank, member.size, deadline.seconds_left(),
                                       member.timeout, own, excuse},
                                      answer);
         pause(waited)) {
      if (patience.passed()) fail_absent({0}, member.timeout);
      member.patrol();
    }
  }
  if (answer.verdict.status != Status{}) throw answer.verdict.error();
  return std::move(answer.payloads);
}

void Rendezvous::gather(Answer& answer) {
  std::vector<int> absent = all_ranks(member.size);
  absent.erase(absent.begin());
  double timeout = member.timeout;
  Deadline deadline(timeout);
  for (const Stopwatch waited; true; pause(waited)) {
    for (const Card& card : collect()) {
      if (card.version != kVersion) {
        fail(Status::kMismatch, "ranks 0 and ", card.rank, " run different versions of Shardwise");
      }
      if (card.size != member.size || card.rank < 0 || card.rank >= card.size) {
        fail(Status::kMismatch, "rank 0 expects ", member.size, " ranks, but rank ", card.rank,
             " expects ", card.size);
      }
      if (std::erase(absent, card.rank) == 0) {
        fail(Status::kMismatch, "two processes say that they are rank ", card.rank, " ", place_);
      }
      answer.payloads[card.rank] = card.payload;
      if (answer.verdict.status == Status{}) answer.verdict = card.excuse;
      // Only rank 0 knows who is missing, so it keeps the earliest deadline for all.
      if (card.seconds_left >= 0 && card.seconds_left < deadline.seconds_left()) {
        deadline = Deadline(card.seconds_left);
        timeout = card.timeout;
      }
    }
    if (absent.empty()) return;
    if (deadline.passed()) fail_absent(absent, timeout);
    member.patrol();
  }
}

void Rendezvous::fail_absent(const std::vector<int>& ranks, double timeout) const {
  fail(Status::kTimeout, name_ranks(ranks), " of ", member.size, " did not join ", place_,
       " within ", timeout, " s. ", trouble(),
       "Check that every rank was started, or raise SHARDWISE_TIMEOUT.");
}

}  // namespace shardwise::launch
