// The supervisor: the process that takes one machine through the attempts of a job, and holds its
// snapshots from one attempt to the next.
//
// It has one loop, which advances its phase as far as it can (`advance`), and then sleeps until a
// signal comes (`await`). An attempt ends in one of two ways:
//
// - All workers return. They then sleep at the end barrier until those of all machines have, and
//   rank 0 exits last, since it may serve a store that the others use (`pass_barrier`).
// - Something fails, here or on another machine, all machines stall, or the launcher gets a signal.
//   The first reason is the attempt's (`stop`), and all children are ended.
//
// The machine is then idle, until restart_policy.hpp has decided what follows.
#include "launch/supervisor.hpp"

#include "core/log.hpp"
#include "core/timeouts.hpp"
#include "launch/process_settings.hpp"
#include "launch/restart_policy.hpp"
#include "launch/snapshot_store.hpp"
#include "launch/stall_watch.hpp"
#include "launch/supervisor_link.hpp"
#include "launch/workers.hpp"

namespace shardwise::launch {
namespace {

using Phase = MachineStatus::Phase;
using Task = Attempt::Task;

class Supervisor {
 public:
  Supervisor(const SpawnRequest& request, const sigset_t& watched, const sigset_t& mask)
      : request_(request), watched_(watched), settings_(mask) {}

  Outcome run() {
    try {
      join();
      while (!outcome_) {
        if (!advance()) await(is_polling() ? timeouts::kSupervisorPoll : idle_poll());
      }
    } catch (const std::exception&) {
      const Error error = as_error(std::current_exception());
      if (!outcome_) outcome_ = {.status = error.status(), .message = error.what()};
    }
    if (workers_) {
      workers_->stop({SIGKILL}, 0);
      while (!workers_->have_stopped()) await(timeouts::kSupervisorPoll);
    }
    return std::move(*outcome_);
  }

 private:
  void join() {
    membership_.emplace(request_, [this] {
      await(0);
      if (own_.stop_signal != 0) outcome_ = interruption();
      if (outcome_) fail(Status::kWorker, "interrupted");
    });
    own_.member = membership_->contacts[request_.machine].member;
    own_.contacts = membership_->contacts;
    if (membership_->is_founder) {
      Attempt first;
      first.number = 1;
      for (const Contact& contact : own_.contacts) first.members.push_back(contact.member);
      accept(std::move(first));
    }
    store_.emplace(membership_->token("snapshots"), request_.machine, membership_->host,
                   request_.timeout);
    link_.emplace(request_, *membership_);
  }

  // Takes one step, and returns whether that has changed the phase.
  bool advance() {
    own_.holds_snapshots = store_->slots().holds_snapshots();
    own_.is_stalled = watches_for_stall() && stall_watch_.is_stalled(*workers_, has_restart_left());
    const View view = link_->exchange(own_);
    const Phase before = own_.phase;
    if (before == Phase::kIdle) {
      await_attempt(view);
    } else if (before == Phase::kStopping) {
      if (!workers_ || workers_->have_stopped()) become_idle();
    } else if (std::optional<Ending> ending = find_ending(view)) {
      stop(std::move(*ending));
    } else if (before == Phase::kReady) {
      if (all_members(view, [](const MachineStatus& /*member*/) { return true; })) start();
    } else if (before == Phase::kRunning) {
      pass_on_warnings();
      if (workers_->have_returned()) own_.phase = Phase::kDone;
    } else {
      pass_barrier(view);
    }
    if (outcome_) link_->exchange(own_);
    return own_.phase != before || outcome_;
  }

  // Whether all members have accepted this machine's attempt, and satisfy `holds`.
  bool all_members(const View& view, const std::function<bool(const MachineStatus&)>& holds) const {
    return std::ranges::all_of(own_.attempt.members, [&](const Member& member) {
      const auto& status = view[member.machine].status;
      return status && status->attempt.is(own_.attempt) && holds(*status);
    });
  }

  void await_attempt(const View& view) {
    // With no workers to answer a warning, it ends the wait for lost machines.
    if (!warnings_.empty() && !std::exchange(own_.progress.was_asked_to_stop, true)) {
      return wake_supervisor();
    }
    bool is_left_out = false;
    for (const Peer& peer : view) {
      if (!peer.status) continue;
      const Attempt& theirs = peer.status->attempt;
      const bool is_busy = peer.is_heard() && peer.status->phase != Phase::kIdle;
      if (is_busy) in_phase_ = {};
      is_left_out |= theirs.task == Task::kTrain && !theirs.names(own_.member) &&
                     (is_busy || theirs.number > own_.attempt.number);
    }
    if (std::optional<Attempt> offered = offered_attempt(own_, view)) {
      accept(std::move(*offered));
    } else if (is_left_out && own_.stop_signal != 0) {
      outcome_ = interruption();
    } else if (auto proposed = propose_attempt(request_, view, in_phase_.seconds())) {
      accept(std::move(*proposed));
    } else if (in_phase_.seconds() >= request_.timeout + timeouts::kLeaderExtra) {
      fail(Status::kTimeout, "the launchers of the other machines have not taken this one in");
    } else if (in_phase_.seconds() >= 1 && !std::exchange(has_logged_wait_, true)) {
      const std::string& cause = own_.ending.outcome.message;
      log(LogLevel::kError, cat(cause, cause.empty() ? "" : "\n", "This machine waits up to ",
                                request_.timeout, " s for the others."));
    }
  }

  void accept(Attempt attempt) {
    const bool is_member = attempt.names(own_.member);
    if (attempt.task == Task::kEnd) {
      outcome_ = final_outcome(attempt.history);
    } else if (!is_member) {
      outcome_ = interruption();
    } else if (attempt.task == Task::kTrain) {
      own_.electorates.push_back({.attempt = attempt.number, .members = attempt.members});
    }
    if (attempt.task == Task::kTrain && is_member && attempt.number > 1) {
      const size_t machines = attempt.members.size();
      log(LogLevel::kError,
          cat(attempt.reason, "\nThe job starts again, with ", attempt.ranks(),
              attempt.ranks() == 1 ? " rank" : " ranks",
              request_.machines > 1 ? cat(" on ", machines, " of ", request_.machines, " machines")
                                    : "",
              ". It has used ", attempt.history.restarts, " of its ", request_.max_restarts,
              " restarts."));
    }
    own_.attempt = std::move(attempt);
    own_.ending = {};
    own_.progress = {};
    if (!outcome_) own_.phase = Phase::kReady;
    in_phase_ = {};
    has_logged_wait_ = is_past_barrier_ = false;
    kept_at_return_.reset();
  }

  Outcome final_outcome(const History& history) {
    Outcome outcome = history.verdict.value();
    outcome.bytes = std::move(outcome.status == Status{} ? result_ : bytes_of_[outcome.message]);
    if (!history.remark.empty()) outcome.message += "\n" + history.remark;
    return outcome;
  }

  Outcome interruption() const {
    return interrupted_by(own_.stop_signal, request_.machine, request_.machines);
  }

  // Where the ranks of the attempt meet. Launchers that may restart keep the master's own port.
  net::HostPort master_of_ranks() const {
    const Contact& first = own_.contacts[own_.attempt.members[0].machine];
    if (!request_.master) return {"127.0.0.1", first.port};
    if (own_.attempt.number == 1 && !membership_->channel) return *request_.master;
    if (first.member.machine == 0 || first.address.is_local()) {
      return {request_.master->host, first.port};
    }
    return {net::HostPort::parse(first.address.describe()).host, first.port};
  }

  void start() {
    const Attempt& attempt = own_.attempt;
    const bool trains = attempt.task == Task::kTrain;
    if (trains) {
      own_.electorates = {{attempt.number, true, attempt.members}};
      store_->slots().note_layout(attempt.members);
    }
    const auto place = std::ranges::find(attempt.members, own_.member);
    const auto index = static_cast<int>(place - attempt.members.begin());
    int first_rank = 0;
    for (int i = 0; i < index; ++i) first_rank += trains ? attempt.members[i].workers : 1;
    const int count = trains ? request_.workers : 1;
    const net::HostPort master = master_of_ranks();

    StoreDirectory directory{.token = membership_->token("snapshots"),
                             .supervisor = getpid(),
                             .machine = request_.machine};
    for (const Member& member : attempt.members) directory.machines.push_back(member.machine);
    for (const Contact& contact : own_.contacts) directory.addresses.push_back(contact.address);
    const std::map<std::string, std::string> variables = {
        {"WORLD_SIZE", cat(trains ? attempt.ranks() : std::ssize(attempt.members))},
        {"LOCAL_WORLD_SIZE", cat(count)},
        {"GROUP_RANK", cat(index)},
        {"MASTER_ADDR", master.host},
        {"MASTER_PORT", cat(master.port)},
        {"TORCHELASTIC_RESTART_COUNT", cat(attempt.history.restarts)},
        {"SHARDWISE_RUN_ID", cat(membership_->key.id(), "-", attempt.number, "-", attempt.leader)},
        {StoreDirectory::kVariable, directory.publish(directory_file_.emplace())}};
    const auto body = [&](int local_rank, std::string& result) {
      for (const auto& [name, value] : variables) setenv(name.c_str(), value.c_str(), 1);
      unsetenv("TORCHELASTIC_USE_AGENT_STORE");
      if (!trains) {  // The signals stay blocked, since more of them may come.
        request_.write_snapshots();
        return 0;
      }
      settings_.restore_in_worker();
      return request_.body(local_rank, result);
    };
    workers_.emplace(first_rank, attempt.members.size() == 1);
    stall_watch_.reset();
    own_.phase = Phase::kRunning;
    try {
      for (int local = 0; local < count; ++local) {
        link_->while_paused([&] { workers_->start(body); });
      }
    } catch (const Error& error) {
      stop({Ending::kFailure, {.status = error.status(), .message = error.what()}});
    }
  }

  std::optional<Ending> find_ending(const View& view) {
    if (std::optional<Outcome> failure = workers_ ? workers_->failure() : std::nullopt) {
      return Ending{Ending::kFailure, std::move(*failure)};
    }
    const bool trains = own_.attempt.task == Task::kTrain;
    if (trains && own_.stop_signal != 0) return Ending{Ending::kSignal, interruption()};
    if (is_past_barrier_) return std::nullopt;
    if (std::optional<Ending> ending = ending_elsewhere(own_, view)) return ending;
    if (own_.phase == Phase::kReady && in_phase_.seconds() >= link_->silence_limit(own_)) {
      return Ending{Ending::kReforming, {.message = "a machine has not accepted the attempt"}};
    }
    const auto does_nothing = [](const MachineStatus& member) {
      return member.is_stalled || member.phase == Phase::kDone;
    };
    if (own_.is_stalled && all_members(view, does_nothing)) {
      return Ending{Ending::kFailure, stall_watch_.failure(workers_->timeout())};
    }
    return trains && own_.phase == Phase::kRunning ? take_in(view) : std::nullopt;
  }

  bool has_restart_left() const { return own_.attempt.history.restarts < request_.max_restarts; }

  // A job that was given no restarts may wait for as long as it likes.
  bool watches_for_stall() const {
    return request_.max_restarts > 0 && own_.attempt.task == Task::kTrain &&
           own_.phase == Phase::kRunning;
  }

  // Ends the attempt for a machine that has returned. If the job keeps its progress, this waits
  // until it next does, so that no work is lost.
  std::optional<Ending> take_in(const View& view) {
    const bool has_rank_0 = own_.attempt.members[0] == own_.member;
    const std::optional<int> machine = has_rank_0 ? returned_machine(own_, view) : std::nullopt;
    if (!machine) {
      kept_at_return_.reset();
      return std::nullopt;
    }
    const uint64_t kept = workers_->progress().kept;
    if (!kept_at_return_) kept_at_return_ = kept;
    const bool keeps_progress = kept != 0 || own_.attempt.history.kept != 0;
    if (keeps_progress && kept == *kept_at_return_) return std::nullopt;
    return Ending{Ending::kReforming, {.message = cat("machine ", *machine, " has returned")}};
  }

  void pass_barrier(const View& view) {
    is_past_barrier_ = is_past_barrier_ || all_members(view, [](const MachineStatus& member) {
                         return member.phase == Phase::kDone || member.phase == Phase::kIdle;
                       });
    if (!is_past_barrier_) return;
    const std::vector<Member>& members = own_.attempt.members;
    const auto has_left = [&](const Member& member) {
      const Peer& peer = view[member.machine];
      return !peer.is_heard() || !peer.status || peer.status->phase != Phase::kDone;
    };
    const bool first_may_leave =
        members[0] != own_.member || std::all_of(members.begin() + 1, members.end(), has_left);
    if (!workers_->release(first_may_leave)) return;
    if (own_.attempt.task == Task::kTrain) result_ = workers_->result();
    own_.ending.cause = Ending::kFinished;
    become_idle();
  }

  // Begins to end the attempt. Workers that are about to be started again get no grace: they have
  // lost their peers, and so could keep nothing.
  void stop(Ending ending) {
    own_.phase = Phase::kStopping;
    own_.ending = std::move(ending);
    Outcome& outcome = own_.ending.outcome;
    bytes_of_.try_emplace(outcome.message, std::exchange(outcome.bytes, {}));
    if (!workers_) return;
    const Ending::Cause cause = own_.ending.cause;
    const bool may_restart =
        has_restart_left() && !workers_->progress().was_asked_to_stop && !is_just_warned();
    if (own_.attempt.task != Task::kTrain || cause == Ending::kReforming ||
        (cause != Ending::kSignal && may_restart)) {
      workers_->stop({SIGKILL}, 0);
    } else {
      workers_->stop(own_.stop_signal != 0 ? stop_signal_ : Workers::Signal{SIGTERM},
                     request_.grace);
    }
  }

  void become_idle() {
    if (workers_) own_.progress = workers_->progress();
    // A warning was a request to stop if the workers have then finished, or have failed within the
    // grace. It may have killed them, or their data loaders.
    if (since_warning_) {
      own_.progress.was_asked_to_stop |= own_.ending.cause == Ending::kFinished || is_just_warned();
    }
    workers_.reset();
    own_.phase = Phase::kIdle;
    in_phase_ = {};
  }

  bool is_just_warned() const {
    return since_warning_ &&
           since_warning_->seconds() < std::max(request_.grace, timeouts::kRootCauseWait);
  }

  void pass_on_warnings() {
    if (own_.attempt.task != Task::kTrain) return;
    for (const Workers::Signal& warning : std::exchange(warnings_, {})) {
      workers_->send(warning);
      since_warning_.emplace();
    }
  }

  // Whether something may happen that raises no signal.
  bool is_polling() const {
    return own_.phase == Phase::kStopping || kept_at_return_ ||
           (workers_ && workers_->is_holding_failure());
  }
  double idle_poll() const {
    if (request_.machines > 1) return timeouts::kLauncherHeartbeat;
    return watches_for_stall() ? timeouts::kStallPoll.shortest : timeouts::kSupervisorIdlePoll;
  }

  // Sleeps until a signal comes or `seconds` have passed, and takes note of the signal.
  void await(double seconds) {
    siginfo_t event{};
    const timespec limit{static_cast<time_t>(seconds),
                         static_cast<long>(seconds * 1e9) % 1'000'000'000};
    const int number = sigtimedwait(&watched_, &event, &limit);
    // What does not come from the caller went to the whole process group, as Ctrl-C does.
    const bool is_from_terminal = event.si_code == SI_KERNEL;
    const Workers::Signal signal{number, is_from_terminal || event.si_pid != caller_};
    if (number == SIGCHLD) {
      if (workers_) workers_->reap(event.si_pid);  // The one that ended first, if several have.
    } else if (number == orphan_signal()) {
      if (getppid() != caller_) outcome_ = launcher_lost(request_.machine, "was killed");
    } else if (number == SIGUSR1 || number == SIGUSR2) {
      Deadline& echo = echoes_.try_emplace(number, 0).first->second;
      if (signal.group_has_it || echo.passed()) {
        // Workers that have yet to start get it when they have.
        warnings_.push_back({number, signal.group_has_it && workers_});
        since_warning_.emplace();
      }
      echo = Deadline(signal.group_has_it ? timeouts::kSignalEcho : 0);
    } else if (number > 0 && own_.stop_signal == 0) {
      own_.stop_signal = number;
      stop_signal_ = signal;
    } else if (number == SIGINT && is_from_terminal) {  // The user will not wait.
      if (own_.phase != Phase::kStopping || !workers_) outcome_ = interruption();
      if (workers_) workers_->stop({SIGKILL}, 0);
    }
  }

  const SpawnRequest& request_;
  const sigset_t& watched_;
  pid_t caller_ = getppid();
  ProcessSettings settings_;
  std::optional<JobMembership> membership_;
  std::optional<SnapshotStore> store_;
  std::optional<SupervisorLink> link_;
  MachineStatus own_;
  // Since this machine has accepted its attempt, or since it has last seen workers anywhere.
  Stopwatch in_phase_;
  bool has_logged_wait_ = false;
  StallWatch stall_watch_;

  // These are of the current attempt.
  std::optional<Report> directory_file_;
  std::optional<Workers> workers_;
  bool is_past_barrier_ = false;
  // Progress::kept when a machine was first seen to have returned.
  std::optional<uint64_t> kept_at_return_;

  Workers::Signal stop_signal_;
  // SIGUSR1 and SIGUSR2: those yet to be passed on, and until when an echo of each may come.
  std::vector<Workers::Signal> warnings_;
  std::map<int, Deadline> echoes_;
  std::optional<Stopwatch> since_warning_;

  // Local rank 0's result, and the whole messages of failed workers by their abridged ones.
  std::string result_;
  std::map<std::string, std::string> bytes_of_;
  std::optional<Outcome> outcome_;
};

}  // namespace

Outcome supervise(const SpawnRequest& request, const sigset_t& watched, const sigset_t& mask) {
  return Supervisor(request, watched, mask).run();
}

}  // namespace shardwise::launch
