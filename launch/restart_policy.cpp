#include "launch/restart_policy.hpp"

#include <algorithm>
#include <csignal>

#include "comm/membership.hpp"
#include "core/timeouts.hpp"

namespace shardwise::launch {
namespace {

using Group = std::vector<const MachineStatus*>;

// How many attempts in a row may fail in the same way with no progress. SIGKILL mostly comes from
// outside, at any moment, so it takes many more of those to show that the job is the cause.
constexpr int kMaxRepeats = 5;
constexpr int kMaxRepeatedKills = 20;

bool hears(const MachineStatus& listener, const MachineStatus& speaker) {
  const Contact& contact = listener.contacts[speaker.member.machine];
  return contact.member == speaker.member && contact.is_heard != 0;
}

bool fits_into(const Group& group, const MachineStatus& candidate) {
  return std::ranges::all_of(group, [&](const MachineStatus* each) {
    return hears(*each, candidate) && hears(candidate, *each);
  });
}

// Machines that were cut off may have given up. They must not end the job for the others.
bool has_given_up_apart(const MachineStatus& other, const MachineStatus& own) {
  return other.attempt.history.verdict && !other.attempt.names(own.member);
}

// Returns the group of the lowest machine that this one hears.
Group form_group(const MachineStatus& own, const View& view) {
  Group group;
  for (const Peer& peer : view) {
    if (!peer.is_heard() || !peer.status) continue;
    const bool is_apart =
        has_given_up_apart(*peer.status, own) || has_given_up_apart(own, *peer.status);
    if (!is_apart && fits_into(group, *peer.status)) group.push_back(peer.status.get());
  }
  return group;
}

bool wins_vote(const Electorate& electorate, const Group& staying, const View& view) {
  std::vector<bool> votes;
  for (const Member& member : electorate.members) {
    const Peer& peer = view[member.machine];
    const bool is_leaving = peer.is_heard() && peer.status && peer.status->stop_signal != 0;
    if (peer.member == member && (peer.has_ended || is_leaving)) continue;
    votes.push_back(std::ranges::count(staying, member, &MachineStatus::member) > 0);
  }
  const size_t ayes = std::ranges::count(votes, true);
  return 2 * ayes > votes.size() || (2 * ayes == votes.size() && ayes > 0 && votes[0]);
}

// Whether no other group can be training, or can begin to.
bool has_quorum(const SpawnRequest& request, const Group& staying, const View& view) {
  if (std::ssize(staying) < request.min_machines) return false;
  // Then two groups that are large enough would have a machine in common.
  if (2 * request.min_machines > request.machines || staying.size() == view.size()) return true;
  std::vector<const Electorate*> known;
  int last_confirmed = 0;
  for (const Peer& peer : view) {
    if (!peer.status) continue;
    for (const Electorate& each : peer.status->electorates) {
      known.push_back(&each);
      if (each.is_confirmed) last_confirmed = std::max(last_confirmed, each.attempt);
    }
  }
  return !known.empty() && std::ranges::all_of(known, [&](const Electorate* each) {
    return each->attempt < last_confirmed || wins_vote(*each, staying, view);
  });
}

// The latest attempt that a group knows of, and what its members in the group say of it.
struct Result {
  explicit Result(const Group& group)
      : attempt(std::ranges::max(group, {}, [](auto* m) { return m->attempt.number; })->attempt) {
    for (const MachineStatus* machine : group) {
      if (!machine->attempt.is(attempt)) continue;
      if (weight(machine->ending) > weight(ending)) ending = machine->ending;
      progress.kept = std::max(progress.kept, machine->progress.kept);
      progress.has_resumed |= machine->progress.has_resumed;
      progress.was_asked_to_stop |= machine->progress.was_asked_to_stop;
      progress.has_run_long |= machine->progress.has_run_long;
    }
    // A machine that was told to end, and has vanished before it could leave, is simply lost.
    if (ending.cause == Ending::kSignal &&
        std::ranges::none_of(group, &MachineStatus::stop_signal)) {
      ending.cause = Ending::kLostMachine;
      progress.was_asked_to_stop = false;
    }
    lacks_member = std::ranges::any_of(attempt.members, [&](const Member& member) {
      return std::ranges::count(group, member, &MachineStatus::member) == 0;
    });
  }

  // If one machine has seen the job finish, it no longer matters that another has lost a machine.
  static int weight(const Ending& ending) {
    constexpr std::array kOrder = {Ending::kNone,     Ending::kReforming, Ending::kLostMachine,
                                   Ending::kFinished, Ending::kSignal,    Ending::kFailure};
    return static_cast<int>(std::ranges::find(kOrder, ending.cause) - kOrder.begin());
  }
  bool has_failed() const {
    return ending.cause == Ending::kFailure || ending.cause == Ending::kLostMachine;
  }

  const Attempt& attempt;
  Ending ending;
  Progress progress;
  bool lacks_member = false;
};

// Counts a worker's failure, and returns whether the job has now failed too often at one point.
bool is_stuck(const Result& result, History& history) {
  const Outcome& failure = result.ending.outcome;
  const bool is_kill = failure.exit_status == kSignalBase + SIGKILL;
  if (is_kill && !result.progress.has_resumed) return false;
  if (history.repeats == 0 || failure.exit_status != history.first_failure.exit_status) {
    history.repeats = 0;
    history.first_failure = failure;
  }
  return ++history.repeats >= (is_kill ? kMaxRepeatedKills : kMaxRepeats);
}

// Adds an attempt to train to the history, with a verdict if the job cannot go on after it.
void record_training(const SpawnRequest& request, const Result& result, bool is_any_leaving,
                     History& history) {
  const Progress& progress = result.progress;
  const Outcome& outcome = result.ending.outcome;
  const bool has_advanced = progress.kept != 0 ? progress.kept != history.kept
                                               : history.kept == 0 && progress.has_run_long;
  if (has_advanced) history.repeats = 0;
  if (progress.kept != 0) history.kept = progress.kept;

  // Ranks that stop for the sake of one machine that leaves do not end the job.
  const bool has_stopped = progress.was_asked_to_stop && result.ending.cause != Ending::kReforming;
  if (has_stopped ? !is_any_leaving : result.ending.cause == Ending::kFinished) {
    history.verdict = outcome;
  } else if (!result.has_failed()) {
    return;
  } else if (result.ending.cause == Ending::kFailure && is_stuck(result, history)) {
    history.verdict = history.first_failure;
    history.remark = cat("The job has failed in this way ", history.repeats,
                         " times in a row, with no progress in between.");
  } else if (history.restarts >= request.max_restarts) {
    const bool repeats_first =
        history.repeats > 0 && outcome.exit_status == history.first_failure.exit_status;
    history.verdict = repeats_first ? history.first_failure : outcome;
    if (history.restarts > 0) history.remark = "No restart is left: see --max-restarts.";
  } else {
    ++history.restarts;
  }
}

// Adds an attempt to write the snapshots to the history. If it has failed, so has the job.
void record_writing(const Result& result, History& history) {
  if (!result.has_failed() || !history.verdict) return;
  const std::string text =
      cat("The latest snapshot is not written: ", result.ending.outcome.message);
  if (history.verdict->status == Status{}) {
    history.verdict = {.status = Status::kFile, .message = text};
  } else {
    history.remark += cat(history.remark.empty() ? "" : "\n", text);
  }
}

std::string explain_wait(const SpawnRequest& request, const Group& staying) {
  const std::string machines = cat(staying.size(), " of its ", request.machines, " machines");
  return cat("After ", request.timeout, " s the job still had only ", machines, " here, ",
             std::ssize(staying) < request.min_machines
                 ? cat("and it needs ", request.min_machines, ": see --min-machines.")
                 : "and the others may be going on without them.");
}

// Returns the members of a group, without the last ones if they have more ranks than a job can.
std::vector<Member> members_of(const Group& group) {
  std::vector<Member> members;
  int ranks = 0;
  for (const MachineStatus* machine : group) {
    ranks += machine->member.workers;
    if (ranks <= kMaxRanks) members.push_back(machine->member);
  }
  return members;
}

}  // namespace

std::optional<Attempt> propose_attempt(const SpawnRequest& request, const View& view,
                                       double waited) {
  const MachineStatus& own = *view[request.machine].status;
  const Group group = form_group(own, view);
  const auto is_idle = [](auto* machine) { return machine->phase == MachineStatus::Phase::kIdle; };
  if (group.front() != &own || !std::ranges::all_of(group, is_idle)) return std::nullopt;

  Group staying = group;
  std::erase_if(staying, [](auto* machine) { return machine->stop_signal != 0; });
  const bool is_any_leaving = staying.size() < group.size();
  const Result result(group);
  const bool has_trained = result.attempt.task == Attempt::Task::kTrain;
  Attempt next{.number = result.attempt.number + 1,
               .leader = request.machine,
               .task = Attempt::Task::kEnd,
               .members = members_of(group),
               .history = result.attempt.history,
               .reason = has_trained || result.has_failed() ? result.ending.outcome.message
                                                            : result.attempt.reason};
  History& history = next.history;
  // If a machine was lost while the snapshots were written, the others may have their backups.
  const bool retries_writing = !has_trained && (result.ending.cause == Ending::kReforming ||
                                                (result.has_failed() && result.lacks_member));
  if (has_trained) {
    record_training(request, result, is_any_leaving, history);
  } else if (!retries_writing) {
    record_writing(result, history);
  }

  const bool may_go_on = has_quorum(request, staying, view);
  for (const MachineStatus* machine : group) {
    if (history.verdict || machine->stop_signal == 0) continue;
    if (machine->stop_signal != SIGINT && may_go_on) continue;
    history.verdict =
        interrupted_by(machine->stop_signal, machine->member.machine, request.machines);
  }
  if (!history.verdict && !may_go_on) {
    if (waited < request.timeout) return std::nullopt;
    history.verdict = {.status = Status::kPeer, .message = next.reason};
    history.remark = explain_wait(request, staying);
  }

  // A machine that leaves takes with it parts that may not have been copied yet.
  const bool has_finished =
      result.ending.cause == Ending::kFinished && !result.progress.was_asked_to_stop;
  if ((has_trained ? !has_finished : retries_writing) && (history.verdict || is_any_leaving) &&
      std::ranges::any_of(group, &MachineStatus::holds_snapshots)) {
    next.task = Attempt::Task::kWriteSnapshots;
  } else if (!history.verdict) {
    next.task = Attempt::Task::kTrain;
    next.members = members_of(staying);
  }
  return next;
}

// A launcher that has proposed the end, or an attempt without itself, may be gone by now.
std::optional<Attempt> offered_attempt(const MachineStatus& own, const View& view) {
  const Attempt* latest = &own.attempt;
  for (const Peer& peer : view) {
    if (!peer.status || peer.status->attempt.number <= latest->number) continue;
    const Attempt& attempt = peer.status->attempt;
    const bool has_succeeded = attempt.task == Attempt::Task::kEnd && attempt.history.verdict &&
                               attempt.history.verdict->status == Status{};
    if (attempt.names(own.member) || has_succeeded) latest = &attempt;
  }
  return latest != &own.attempt ? std::optional(*latest) : std::nullopt;
}

std::optional<Ending> ending_elsewhere(const MachineStatus& own, const View& view) {
  std::optional<Ending> inferred;
  for (const Member& member : own.attempt.members) {
    const Peer& peer = view[member.machine];
    const MachineStatus* status = peer.member == member ? peer.status.get() : nullptr;
    const bool is_in_it = status != nullptr && status->attempt.is(own.attempt);
    const Ending::Cause cause = is_in_it ? status->ending.cause : Ending::kNone;
    if (cause == Ending::kFinished) continue;
    if (cause != Ending::kNone) return status->ending;
    if (status != nullptr && !is_in_it && status->attempt.number >= own.attempt.number) {
      inferred = {.cause = Ending::kReforming, .outcome = {.message = status->attempt.reason}};
    } else if (!inferred && (peer.member != member || !peer.is_heard())) {
      inferred = {.cause = Ending::kLostMachine,
                  .outcome = launcher_lost(member.machine,
                                           peer.is_heard() ? "has been replaced" : peer.loss)};
    }
  }
  return inferred;
}

std::optional<int> returned_machine(const MachineStatus& own, const View& view) {
  Group members;
  for (const Member& member : own.attempt.members) {
    if (!view[member.machine].status) return std::nullopt;
    members.push_back(view[member.machine].status.get());
  }
  for (const Peer& peer : view) {
    const MachineStatus* status = peer.is_heard() ? peer.status.get() : nullptr;
    if (status == nullptr || own.attempt.names(peer.member) || status->stop_signal != 0) continue;
    if (status->phase == MachineStatus::Phase::kIdle && !status->attempt.history.verdict &&
        own.attempt.ranks() + peer.member.workers <= kMaxRanks && fits_into(members, *status)) {
      return peer.member.machine;
    }
  }
  return std::nullopt;
}

}  // namespace shardwise::launch
