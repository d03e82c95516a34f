// Turns a supervisor's status and its invitations into bytes, and back.
#include "launch/attempt.hpp"

#include <cstring>

#include "comm/membership.hpp"
#include "net/frame.hpp"

namespace shardwise::launch {
namespace {

constexpr size_t kMaxMessageBytes = 4096;
// A job counts its attempts, restarts and launchers far short of this, so adding to them is safe.
constexpr int kMaxCounted = 1 << 30;

bool is_count(int number) { return number >= 0 && number <= kMaxCounted; }

int take_count(net::Unpacker& in) {
  const int number = in.take<int>();
  require(is_count(number), "it has a count that cannot be");
  return number;
}

template <class Enum>
Enum take_choice(net::Unpacker& in, Enum last) {
  const auto choice = in.take<Enum>();
  require(choice <= last, "it has a value that is not known");
  return choice;
}

std::string pack_outcome(const Outcome& outcome) {
  return net::pack(outcome.status, outcome.exit_status,
                   outcome.message.substr(0, kMaxMessageBytes));
}

Outcome take_outcome(net::Unpacker& in) {
  const bool has_failed = net::Unpacker(in).take<Status>() != Status{};
  return {.status = has_failed ? in.status() : in.take<Status>(),
          .exit_status = in.take<int>(),
          .message = std::string(in.text())};
}

bool take_flag(net::Unpacker& in) { return in.take<uint8_t>() != 0; }

void require_possible(const Member& member, int machines) {
  require(member.machine >= 0 && member.machine < machines && is_count(member.incarnation) &&
              member.workers >= 1 && member.workers <= kMaxLocalRanks,
          "it names a launcher that cannot be");
}

std::vector<Member> take_members(net::Unpacker& in, int machines) {
  std::vector<Member> members = in.list<Member>();
  int previous = -1;
  int ranks = 0;
  for (const Member& member : members) {
    require_possible(member, machines);
    ranks += member.workers;
    require(member.machine > previous && ranks <= kMaxRanks, "its members cannot form a job");
    previous = member.machine;
  }
  return members;
}

std::vector<Contact> take_contacts(net::Unpacker& in, int machines) {
  std::vector<Contact> contacts = in.list<Contact>();
  require(std::ssize(contacts) == machines, "it is from a job of other machines");
  for (int machine = 0; machine < machines; ++machine) {
    require_possible(contacts[machine].member, machines);
    require(contacts[machine].member.machine == machine, "its contacts are out of order");
  }
  return contacts;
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
  return {.number = take_count(in),
          .leader = in.take<int>(),
          .task = take_choice(in, Attempt::Task::kEnd),
          .members = take_members(in, machines),
          .history = {.restarts = take_count(in),
                      .kept = in.take<uint64_t>(),
                      .repeats = take_count(in),
                      .first_failure = take_outcome(in),
                      .verdict = take_flag(in) ? std::optional(take_outcome(in)) : std::nullopt,
                      .remark = std::string(in.text())},
          .reason = std::string(in.text())};
}

}  // namespace

std::string Invitation::pack() const { return net::pack(key, master, contacts); }

Invitation Invitation::unpack(std::string_view bytes, int machines) {
  net::Unpacker in(bytes);
  return {.key = in.take<net::Token>(),
          .master = in.take<net::Address>(),
          .contacts = take_contacts(in, machines)};
}

bool Attempt::names(const Member& member) const { return std::ranges::count(members, member) > 0; }

int Attempt::ranks() const {
  int ranks = 0;
  for (const Member& member : members) ranks += member.workers;
  return ranks;
}

std::string MachineStatus::pack() const {
  std::string bytes =
      net::pack(member, phase) + pack_attempt(attempt) + net::pack(ending.cause) +
      pack_outcome(ending.outcome) +
      net::pack(progress.kept, progress.has_resumed, progress.was_asked_to_stop,
                progress.has_run_long, stop_signal, holds_snapshots, is_stalled, contacts);
  for (const Electorate& each : electorates) {
    bytes += net::pack(each.attempt, each.is_confirmed, each.members);
  }
  return bytes;
}

MachineStatus MachineStatus::unpack(std::string_view bytes, int machines) {
  net::Unpacker in(bytes);
  MachineStatus status{
      .member = in.take<Member>(),
      .phase = take_choice(in, Phase::kStopping),
      .attempt = take_attempt(in, machines),
      .ending = {.cause = take_choice(in, Ending::kReforming), .outcome = take_outcome(in)},
      .progress = {.kept = in.take<uint64_t>(),
                   .has_resumed = take_flag(in),
                   .was_asked_to_stop = take_flag(in),
                   .has_run_long = take_flag(in)},
      .stop_signal = in.take<int>(),
      .holds_snapshots = take_flag(in),
      .is_stalled = take_flag(in),
      .electorates = {},
      .contacts = take_contacts(in, machines)};
  require_possible(status.member, machines);
  require(status.attempt.task != Attempt::Task::kEnd || status.attempt.history.verdict.has_value(),
          "it ends the job with no verdict");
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
