// Turns a supervisor's status into bytes, and back.
#include "launch/attempt.hpp"

#include <cstring>

#include "comm/membership.hpp"
#include "net/frame.hpp"

namespace shardwise::launch {
namespace {

constexpr size_t kMaxMessageBytes = 4096;

std::string pack_outcome(const Outcome& outcome) {
  return net::pack(outcome.status, outcome.exit_status,
                   outcome.message.substr(0, kMaxMessageBytes));
}

Outcome take_outcome(net::Unpacker& in) {
  return {.status = in.take<Status>(),
          .exit_status = in.take<int>(),
          .message = std::string(in.text())};
}

bool take_flag(net::Unpacker& in) { return in.take<uint8_t>() != 0; }

std::vector<Member> take_members(net::Unpacker& in, int machines) {
  std::vector<Member> members = in.list<Member>();
  for (const Member& member : members) {
    require(member.machine >= 0 && member.machine < machines && member.workers >= 1 &&
                member.workers <= kMaxLocalRanks,
            "it names a launcher that cannot be");
  }
  return members;
}

std::string pack_attempt(const Attempt& attempt) {
  const History& history = attempt.history;
  return net::pack(attempt.number, attempt.leader, attempt.task, attempt.members, history.restarts,
                   history.kept, history.repeats) +
         pack_outcome(history.first_failure) + net::pack(history.verdict.has_value()) +
         (history.verdict ? pack_outcome(*history.verdict) : "") +
         net::pack(history.remark, attempt.reason);
}

Attempt take_attempt(net::Unpacker& in, int machines) {
  return {.number = in.take<int>(),
          .leader = in.take<int>(),
          .task = in.take<Attempt::Task>(),
          .members = take_members(in, machines),
          .history = {.restarts = in.take<int>(),
                      .kept = in.take<uint64_t>(),
                      .repeats = in.take<int>(),
                      .first_failure = take_outcome(in),
                      .verdict = take_flag(in) ? std::optional(take_outcome(in)) : std::nullopt,
                      .remark = std::string(in.text())},
          .reason = std::string(in.text())};
}

}  // namespace

bool Attempt::names(const Member& member) const { return std::ranges::count(members, member) > 0; }

int Attempt::ranks() const {
  int ranks = 0;
  for (const Member& member : members) ranks += member.workers;
  return ranks;
}

std::string MachineStatus::pack() const {
  std::string bytes = net::pack(member, phase) + pack_attempt(attempt) + net::pack(ending.cause) +
                      pack_outcome(ending.outcome) +
                      net::pack(progress.kept, progress.has_resumed, progress.was_asked_to_stop,
                                progress.has_run_long, stop_signal, holds_snapshots, contacts);
  for (const Electorate& each : electorates) {
    bytes += net::pack(each.attempt, each.is_confirmed, each.members);
  }
  return bytes;
}

MachineStatus MachineStatus::unpack(std::string_view bytes, int machines) {
  net::Unpacker in(bytes);
  MachineStatus status{.member = in.take<Member>(),
                       .phase = in.take<Phase>(),
                       .attempt = take_attempt(in, machines),
                       .ending = {.cause = in.take<Ending::Cause>(), .outcome = take_outcome(in)},
                       .progress = {.kept = in.take<uint64_t>(),
                                    .has_resumed = take_flag(in),
                                    .was_asked_to_stop = take_flag(in),
                                    .has_run_long = take_flag(in)},
                       .stop_signal = in.take<int>(),
                       .holds_snapshots = take_flag(in),
                       .electorates = {},
                       .contacts = in.list<Contact>()};
  require(std::ssize(status.contacts) == machines, "it is from a job of other machines");
  while (!in.is_at_end()) {
    status.electorates.push_back({.attempt = in.take<int>(),
                                  .is_confirmed = take_flag(in),
                                  .members = take_members(in, machines)});
  }
  return status;
}

std::string name_signal(int signal) { return cat("signal ", signal, " (", strsignal(signal), ")"); }

Outcome launcher_lost(int machine, std::string_view reason) {
  return {.status = Status::kPeer,
          .message = cat("the launcher of machine ", machine, " ", reason)};
}

Outcome interrupted_by(int signal, int machine, int machines) {
  return {.status = Status::kWorker,
          .exit_status = kSignalBase + signal,
          .message = cat("the launcher ", machines > 1 ? cat("of machine ", machine, " ") : "",
                         "got ", name_signal(signal))};
}

}  // namespace shardwise::launch
