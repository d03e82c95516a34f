// The target for what launchers tell each other: statuses, on which the restart policy then
// decides, and invitations.
#include <climits>
#include <csignal>

#include "comm/membership.hpp"
#include "launch/restart_policy.hpp"
#include "tests/fuzz/samples.hpp"
#include "tests/fuzz/targets.hpp"

namespace shardwise::test::fuzz {
namespace {

using namespace launch;

// A frame whose type is another machine's number is that machine's status.
constexpr uint8_t kInvitationFrame = kSampleMachines;

// Uses contacts as a launcher that joins, or replaces another, does.
void use_contacts(const std::vector<Contact>& contacts) {
  insist(contacts.size() == kSampleMachines, "each machine has a contact");
  for (int machine = 0; machine < kSampleMachines; ++machine) {
    const Member& member = contacts[machine].member;
    insist(member.machine == machine, "contacts are by machine");
    insist(member.workers >= 1 && member.workers <= kMaxLocalRanks, "a launcher's workers are few");
    insist(member.incarnation < INT_MAX, "a launcher can be replaced");
    insist(!contacts[machine].address.describe().empty(), "an address can be named");
  }
}

// Uses an attempt as the supervisor that accepts it does.
void use_attempt(const Attempt& attempt) {
  insist(attempt.task <= Attempt::Task::kEnd, "an attempt has a task");
  insist(attempt.ranks() <= kMaxRanks, "an attempt's ranks are within the limit");
  insist(attempt.task != Attempt::Task::kEnd || attempt.history.verdict, "an end has a verdict");
  const std::optional<Outcome>& verdict = attempt.history.verdict;
  if (!verdict || verdict->status == Status{}) return;
  insist(is_accepted([&] { net::Unpacker(net::pack(verdict->status)).status(); }),
         "a verdict has one of the library's statuses");
}

// Asks the policy all that machine 0 would, in an idle job of which one machine may go on.
void decide(View& view) {
  const MachineStatus& own = *view[0].status;
  const SpawnRequest request{
      .machines = kSampleMachines, .master = {}, .timeout = 1, .max_restarts = 3};
  ending_elsewhere(own, view);
  returned_machine(own, view);
  std::optional<Attempt> next = offered_attempt(own, view);
  if (!next) next = propose_attempt(request, view, request.timeout);
  if (!next) return;
  use_attempt(*next);
  if (next->task == Attempt::Task::kEnd || !next->names(own.member)) return;
  MachineStatus later = own;
  later.attempt = std::move(*next);
  view[0].status = std::make_shared<MachineStatus>(std::move(later));
}

bool run_launchers(std::string_view bytes) {
  const MachineStatus own = sample_status(0);
  View view;
  for (const Contact& contact : own.contacts) view.push_back({.member = contact.member});
  view[0].status = std::make_shared<MachineStatus>(own);
  return accepts_stream(bytes, [&](const net::Frame& frame) {
    if (frame.type == kInvitationFrame) {
      return use_contacts(Invitation::unpack(frame.body, kSampleMachines).contacts);
    }
    require(frame.type > 0 && frame.type < kSampleMachines, "its machine is unknown");
    const auto status =
        std::make_shared<MachineStatus>(MachineStatus::unpack(frame.body, kSampleMachines));
    insist(MachineStatus::unpack(status->pack(), kSampleMachines).pack() == status->pack(),
           "a status is sent as it was read");
    use_contacts(status->contacts);
    // SupervisorLink takes a status only from the launcher that it names.
    require(status->member == status->contacts[frame.type].member, "it is from another launcher");
    view[frame.type] = {.member = status->member, .status = status};
    decide(view);
  });
}

}  // namespace

Target launchers_target() {
  MachineStatus failed = sample_status(1);
  failed.ending = {.cause = Ending::kFailure,
                   .outcome = {.status = Status::kWorker, .message = "exited"}};
  failed.holds_snapshots = true;
  MachineStatus leaving = sample_status(2);
  leaving.stop_signal = SIGTERM;
  MachineStatus ended = sample_status(1);
  ended.attempt.number = 5;
  ended.attempt.task = Attempt::Task::kEnd;
  ended.attempt.history.verdict = failed.ending.outcome;
  const Invitation invitation{.key = {}, .master = {}, .contacts = failed.contacts};
  return {.name = "launchers",
          .run = run_launchers,
          .samples = {stream_of({{1, failed.pack()}, {2, leaving.pack()}}),
                      stream_of({{kInvitationFrame, invitation.pack()}, {1, ended.pack()}})}};
}

}  // namespace shardwise::test::fuzz
