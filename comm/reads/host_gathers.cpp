#include "comm/reads/host_gathers.hpp"

#include <bit>
#include <cmath>

namespace shardwise::reads {

void HostGathers::gather(uint64_t unit, std::span<const Collective> calls) {
  ++position_.number;
  const Verdict verdict = ask(unit);
  lead_ = verdict == Verdict::kAhead ? lead_ + 1 : 0;
  has_diverged_ |= verdict == Verdict::kDiffers;
  if (verdict == Verdict::kTogether) return together_.gather(calls, {});
  for (const Collective& call : calls) {
    for (int rank = 0; rank < together_.size(); ++rank) {
      memory_.read(rank, {call.send, call.count, call.dtype},
                   element(call.recv, rank * call.count, call.dtype));
    }
  }
}

// A rank that is ahead waits ever more seldom: a slow peer still catches up, and a rank that runs
// alone loses little time.
Verdict HostGathers::ask(uint64_t unit) {
  Server& server = memory_.server();
  const int matcher = server.matcher_rank();
  const bool waits = !has_diverged_ && std::has_single_bit(lead_ + 1);
  const GatherQuestion question{position_, unit, waits ? 1U : 0U};
  const uint64_t ticket = server.ask(matcher, kGather, net::pack(question));
  const double patience = timeouts::kGatherTogether * std::log2(together_.size());
  std::optional<std::string> answer = server.take_answer(ticket, patience);
  if (!answer) {
    server.tell(matcher, net::Frame::of(kSettle, position_, Verdict::kAhead));
    answer = memory_.await(matcher, ticket, "a gather");
  }
  return net::Unpacker(*answer).take<Verdict>();
}

void HostGathers::begin_epoch() {
  position_ = {.epoch = position_.epoch + 1, .number = 0};
  lead_ = 0;
  has_diverged_ = false;
  Server& server = memory_.server();
  server.tell(server.matcher_rank(), net::Frame::of(kSettle, position_, Verdict::kBehind));
}

}  // namespace shardwise::reads
