#include "launch/workers.hpp"

#include <sys/prctl.h>
#include <sys/wait.h>

#include "comm/exit_hook.hpp"
#include "comm/failure_note.hpp"
#include "comm/membership.hpp"
#include "core/host/at_exit.hpp"
#include "core/log.hpp"
#include "core/timeouts.hpp"
#include "launch/descendants.hpp"

namespace shardwise::launch {
namespace {

// Describes the failure of a worker that has ended with `status`, as waitpid gives it.
Outcome describe_exit(int rank, int status, const Report& report) {
  if (WIFSIGNALED(status)) {
    return {.status = Status::kWorker,
            .exit_status = kSignalBase + WTERMSIG(status),
            .message = cat("rank ", rank, " was killed by ", name_signal(WTERMSIG(status)))};
  }
  Outcome failure{.status = Status::kWorker, .exit_status = WEXITSTATUS(status)};
  failure.bytes = report.read();
  // Any bytes may follow a NUL.
  const auto text = std::string_view(failure.bytes).substr(0, failure.bytes.find('\0'));
  failure.message = cat("rank ", rank, " exited with status ", failure.exit_status,
                        text.empty() ? "" : ": ", abridged(text));
  return failure;
}

void deliver(Workers::Signal signal, pid_t child) {
  if (!signal.group_has_it || getpgid(child) != getpgrp()) kill(child, signal.number);
}

}  // namespace

Workers::ExitGate::ExitGate() {
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) fail_system("make a pipe");
  read_end_ = Descriptor(ends[0]);
  write_end_ = Descriptor(ends[1]);
}

void Workers::ExitGate::wait() const {
  for (char byte = 0; read(read_end_.get(), &byte, 1) < 0 && errno == EINTR;) {
  }
}

void Workers::start(const Body& body) {
  const auto local = static_cast<int>(reports_.size());
  const std::string report = reports_.emplace_back().path();
  const pid_t supervisor = getpid();
  const pid_t child = fork();
  if (child < 0) fail_system("start a worker");
  if (child > 0) {
    running_[child] = local;
    return;
  }

  prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (getppid() != supervisor) _exit(1);  // It died before that could take effect.
  int status = 1;
  try {
    setenv("RANK", cat(first_rank_ + local).c_str(), 1);
    setenv("LOCAL_RANK", cat(local).c_str(), 1);
    setenv(kReportVariable, report.c_str(), 1);
    status = run(body, local);
  } catch (...) {
    // Even the message could not be passed on.
  }
  _exit(status);
}

// Runs in a worker's process, and returns its exit status.
int Workers::run(const Body& body, int local) {
  const Report report = std::move(reports_.back());
  reports_.clear();
  for (ExitGate& gate : gates_) gate.open();
  const pid_t supervisor = getppid();

  std::string result;
  int status = 1;
  try {
    status = body(local, result);
    if (status == 0 && AtExit::run_all(0) != 0) {
      fail(Status::kFile, "its last save has failed in the background");
    }
    if (status == 0) report.write(local == 0 ? result : std::string_view());
  } catch (...) {
    status = 1;
    result = as_error(std::current_exception()).what();
  }
  std::fflush(nullptr);
  if (status != 0) {
    report.write(result);
    return status % 256 != 0 ? status : 1;
  }
  ExitHook::run_all(false);
  report.set(Report::kHasReturned);
  kill(supervisor, SIGCHLD);
  gates_[local == 0].wait();
  return 0;
}

void Workers::reap(pid_t first) {
  if (first > 0) reap_one(first);
  while (reap_one(-1)) {
  }
}

// Collects the child `which`, or any for -1, and returns whether one had ended.
bool Workers::reap_one(pid_t which) {
  int status = 0;
  const pid_t child = waitpid(which, &status, WNOHANG);
  const auto entry = running_.extract(child);
  if (entry.empty() || status == 0 || failure_) return child > 0;

  const Report& report = reports_[entry.mapped()];
  Outcome failure = describe_exit(first_rank_ + entry.mapped(), status, report);
  // An exception that nothing catches aborts. No other signal follows from an error.
  if (!report.has(Report::kLostPeer) || (WIFSIGNALED(status) && WTERMSIG(status) != SIGABRT)) {
    if (held_failure_) {
      failure.message += cat("\nEarlier, having lost a peer, ", abridged(held_failure_->message));
    }
    failure_ = std::move(failure);
  } else if (!held_failure_) {
    held_failure_ = std::move(failure);
    hold_until_ = Deadline(timeouts::kRootCauseWait);
  }
  return true;
}

std::optional<Outcome> Workers::failure() const {
  if (failure_) return failure_;
  return hold_until_.passed() || (running_.empty() && is_alone_) ? held_failure_ : std::nullopt;
}

Progress Workers::progress() const {
  Progress progress{.has_run_long = age_.seconds() >= timeouts::kLongAttempt};
  for (const Report& report : reports_) {
    progress.kept = std::max(progress.kept, report.progress());
    progress.has_resumed |= report.has(Report::kHasResumed);
    progress.was_asked_to_stop |= report.has(Report::kWasAskedToStop);
  }
  return progress;
}

double Workers::timeout() const {
  double longest = 0;
  bool is_watched = false;
  for (const Report& report : reports_) {
    longest = std::max(longest, report.timeout());
    is_watched |= report.has(Report::kIsWatched);
  }
  return is_watched ? longest : 0;
}

bool Workers::take_signs_of_life() const {
  bool has_any = false;
  for (const Report& report : reports_) {
    has_any |= report.has(Report::kShowsLife);
    report.clear(Report::kShowsLife);
  }
  return has_any;
}

bool Workers::have_returned() const { return !failure_ && !held_failure_ && all_wait_at_gates(); }

bool Workers::all_wait_at_gates() const {
  return std::ranges::all_of(running_, [this](const auto& worker) {
    return reports_[worker.second].has(Report::kHasReturned);
  });
}

bool Workers::release(bool first_may_leave) {
  gates_[0].open();
  const bool only_first =
      running_.empty() || (running_.size() == 1 && running_.begin()->second == 0);
  if (only_first && first_may_leave) gates_[1].open();
  return running_.empty();
}

void Workers::send(Signal signal) const {
  for (const auto& [child, local] : running_) deliver(signal, child);
}

void Workers::stop(Signal signal, double grace) {
  if (stop_signal_.number != 0 && kill_at_.seconds_left() <= grace) return;
  if (stop_signal_.number == 0) stop_signal_ = signal;
  grace_ = grace;
  kill_at_ = Deadline(grace);
}

// Each child is signalled once, orphans as they are adopted. A shell outlives SIGINT until its
// command ends, so that goes to all descendants at once.
bool Workers::have_stopped() {
  if (siginfo_t any{}; waitid(P_ALL, 0, &any, WEXITED | WNOHANG | WNOWAIT) != 0) return true;
  if (all_wait_at_gates()) release(true);  // They have heeded the signal, and returned.
  std::vector<pid_t> children = find_children(stop_signal_.number == SIGINT && asked_.empty());
  for (const auto& [child, local] : running_) children.push_back(child);
  if (kill_at_.passed() && !give_up_at_) {
    give_up_at_ = Deadline(timeouts::kAfterKill);
    if (grace_ > 0) log_kill();
  }
  for (const pid_t child : children) {
    if (asked_.insert(child).second) deliver(stop_signal_, child);
    if (give_up_at_) kill(child, SIGKILL);
  }
  return give_up_at_ && give_up_at_->passed();
}

void Workers::log_kill() const {
  std::vector<int> ranks;
  ranks.reserve(running_.size());
  for (const auto& [child, local] : running_) ranks.push_back(first_rank_ + local);
  std::ranges::sort(ranks);
  log(LogLevel::kError,
      cat("killed ", ranks.empty() ? "what the ranks had started" : name_ranks(ranks),
          ", still running ", grace_, " s after ", name_signal(stop_signal_.number),
          ". To allow more time, raise --grace."));
}

}  // namespace shardwise::launch
