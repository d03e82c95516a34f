// The supervisor: the process that forks the workers, notices when one dies, and stops the others.
//
// It has one loop, which sleeps until a signal comes (`await`). A job ends in one of two ways:
//
// - All workers return. They then sleep at the end barrier until those of all machines have, and
//   rank 0 exits last, since it may serve a store that the others use (`is_finished`).
// - Something fails: a worker here (`reap`), another machine, or the caller. The first failure is
//   the job's (`stop`), and all children are signalled, and killed after the grace period
//   (`end_children`). A worker that has only lost a peer is a symptom, so its failure is held back
//   for a while, in case the peer's own comes.
#include "launch/supervisor.hpp"

#include <netinet/in.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include <map>

#include "comm/exit_hook.hpp"
#include "comm/failure_note.hpp"
#include "core/deadline.hpp"
#include "core/host/at_exit.hpp"
#include "core/timeouts.hpp"
#include "launch/descendants.hpp"
#include "launch/report.hpp"
#include "launch/supervisor_link.hpp"

namespace shardwise::launch {
namespace {

// A shell reports death by a signal as this plus the signal's number.
constexpr int kSignalBase = 128;

// Chooses a free port to name the job. `holder` keeps it bound, so that no other job is given it,
// but does not listen, so that a rank still can (PyTorch's store does).
net::HostPort reserve_port(Descriptor& holder) {
  holder = Descriptor(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
  sockaddr_in address{};
  address.sin_family = AF_INET;
  auto* generic = reinterpret_cast<sockaddr*>(&address);
  socklen_t size = sizeof address;
  const int yes = 1;
  if (bind(holder.get(), generic, size) != 0 || getsockname(holder.get(), generic, &size) != 0 ||
      setsockopt(holder.get(), SOL_SOCKET, SO_REUSEADDR, &yes, sizeof yes) != 0) {
    fail_system("reserve a port");
  }
  return {"127.0.0.1", ntohs(address.sin_port)};
}

// A pipe on which workers sleep until every process has closed its end for writing.
class ExitGate {
 public:
  ExitGate() {
    std::array<int, 2> ends{};
    if (pipe2(ends.data(), O_CLOEXEC) != 0) fail_system("make a pipe");
    read_end_ = Descriptor(ends[0]);
    write_end_ = Descriptor(ends[1]);
  }

  void open() { write_end_ = {}; }
  void wait() const {
    for (char byte = 0; read(read_end_.get(), &byte, 1) < 0 && errno == EINTR;) {
    }
  }

 private:
  Descriptor read_end_;
  Descriptor write_end_;
};

std::string name_signal(int signal) { return cat("signal ", signal, " (", strsignal(signal), ")"); }

Outcome interrupted_by(int signal) {
  return {.status = Status::kWorker,
          .exit_status = kSignalBase + signal,
          .message = cat("the launcher got ", name_signal(signal))};
}

// Describes the failure of a worker that has ended with `status`, as waitpid gives it.
Outcome describe_exit(int rank, int status, const Report& report) {
  if (WIFSIGNALED(status)) {
    return {.status = Status::kWorker,
            .exit_status = kSignalBase + WTERMSIG(status),
            .message = cat("rank ", rank, " was killed by ", name_signal(WTERMSIG(status)))};
  }
  Outcome failure{.status = Status::kWorker, .exit_status = WEXITSTATUS(status)};
  failure.bytes = report.read();
  failure.message = cat("rank ", rank, " exited with status ", failure.exit_status,
                        failure.bytes.empty() ? "" : ": ", abridged(failure.bytes));
  return failure;
}

class Supervisor {
 public:
  Supervisor(const SpawnRequest& request, const sigset_t& watched, const sigset_t& mask)
      : request_(request), watched_(watched), mask_(mask) {}

  Outcome run() {
    try {
      link_.emplace(request_, [this] {
        await(0);
        if (outcome_) fail(Status::kWorker, "interrupted");
      });
      const net::HostPort master = request_.master ? *request_.master : reserve_port(port_);
      struct sigaction by_default {};  // If the caller ignores SIGCHLD, there would be no statuses.
      sigaction(SIGCHLD, &by_default, &on_child_);
      prctl(PR_SET_CHILD_SUBREAPER, 1);
      for (int local = 0; local < request_.workers; ++local) start(local, master);
      prctl(PR_SET_NAME, "sw-supervisor");  // Whoever kills the caller by name should spare this.
      link_->start();
    } catch (const std::exception&) {
      const Error error = as_error(std::current_exception());
      stop({.status = error.status(), .message = error.what()}, SIGTERM);
    }
    while (!outcome_ && !is_finished()) {
      await(held_failure_ ? timeouts::kSupervisorPoll : timeouts::kSupervisorIdlePoll);
    }
    if (!outcome_) return {.exit_status = 0, .bytes = reports_[0].read()};
    const Deadline flush(timeouts::kSupervisorFailureFlush);
    end_children();
    while (link_ && !link_->is_failure_known() && !flush.passed()) {
      await(timeouts::kSupervisorPoll);
    }
    return std::move(*outcome_);
  }

 private:
  void start(int local, const net::HostPort& master) {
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
      set_variables(local, master, report);
      status = run_worker(local);
    } catch (...) {
      // Even the message could not be passed on.
    }
    _exit(status);
  }

  void set_variables(int local, const net::HostPort& master, const std::string& report) const {
    const auto set = [](const char* name, const auto& value) {
      setenv(name, cat(value).c_str(), 1);
    };
    set("RANK", link_->first_rank() + local);
    set("WORLD_SIZE", link_->ranks());
    set("LOCAL_RANK", local);
    set("LOCAL_WORLD_SIZE", request_.workers);
    set("GROUP_RANK", request_.machine);
    set("MASTER_ADDR", master.host);
    set("MASTER_PORT", master.port);
    set(kReportVariable, report);
    set("SHARDWISE_RUN_ID", link_->run_name().empty() ? cat(master.port) : link_->run_name());
    unsetenv("TORCHELASTIC_USE_AGENT_STORE");
  }

  // Runs in a worker's process, and returns its exit status.
  int run_worker(int local) {
    const Report report = std::move(reports_.back());
    reports_.clear();
    for (ExitGate& gate : gates_) gate.open();
    const pid_t supervisor = getppid();
    sigaction(SIGCHLD, &on_child_, nullptr);
    sigprocmask(SIG_SETMASK, &mask_, nullptr);

    std::string result;
    int status = 1;
    try {
      status = request_.body(local, result);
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

  // Advances the end barrier, and returns whether all workers have exited. None exits until all are
  // done, and rank 0 not until the others have exited.
  bool is_finished() {
    if (held_failure_) return false;
    for (const auto& [child, local] : running_) {
      if (!reports_[local].has(Report::kHasReturned)) return false;
    }
    if (!link_->is_past_barrier()) return false;
    gates_[0].open();
    const bool only_first =
        running_.empty() || (running_.size() == 1 && running_.begin()->second == 0);
    if (!only_first || !link_->may_leave()) return false;
    gates_[1].open();
    return running_.empty();
  }

  // Sleeps until a signal comes or `seconds` have passed, and handles what has happened.
  void await(double seconds) {
    siginfo_t event{};
    const timespec limit{static_cast<time_t>(seconds),
                         static_cast<long>(seconds * 1e9) % 1'000'000'000};
    const int signal = sigtimedwait(&watched_, &event, &limit);
    if (signal == SIGCHLD) {
      reap(event.si_pid);  // The one that ended first, if several have.
      while (reap(-1)) {
      }
    } else if (signal == orphan_signal()) {
      if (getppid() == caller_) return;
      stop(Outcome::launcher_lost(request_.machine, "was killed"), SIGKILL);
      kill_at_ = Deadline(0);
    } else if (signal > 0 && signal != SIGUSR1 && signal != SIGUSR2) {
      // What does not come from the caller went to the whole process group, as Ctrl-C does.
      if (!outcome_) group_has_signal_ = event.si_code == SI_KERNEL || event.si_pid != caller_;
      stop(interrupted_by(signal), signal);
    }
    if (const auto elsewhere = link_ ? link_->failure() : std::nullopt) stop(*elsewhere, SIGTERM);
    if (held_failure_ && (hold_until_.passed() || (running_.empty() && request_.machines == 1))) {
      stop(*held_failure_, SIGTERM);
    }
  }

  // Collects the child `which`, or any for -1, and returns whether one had ended. This is where the
  // supervisor notices a dead worker.
  bool reap(pid_t which) {
    int status = 0;
    const pid_t child = which != 0 ? waitpid(which, &status, WNOHANG) : 0;
    const auto entry = running_.extract(child);
    if (entry.empty() || status == 0 || outcome_) return child > 0;

    const Report& report = reports_[entry.mapped()];
    Outcome failure = describe_exit(link_->first_rank() + entry.mapped(), status, report);
    // An exception that nothing catches aborts. No other signal follows from an error.
    if (!report.has(Report::kLostPeer) || (WIFSIGNALED(status) && WTERMSIG(status) != SIGABRT)) {
      if (held_failure_) {
        failure.message += cat("\nEarlier, having lost a peer, ", abridged(held_failure_->message));
      }
      stop(std::move(failure), SIGTERM);
    } else if (!held_failure_) {
      held_failure_ = std::move(failure);
      hold_until_ = Deadline(timeouts::kRootCauseWait);
    }
    return true;
  }

  // Begins to stop the job with `signal`. Only the first reason counts: the rest follow from it.
  void stop(Outcome reason, int signal) {
    if (outcome_) return;
    outcome_ = std::move(reason);
    kill_at_ = Deadline(request_.grace);
    stop_signal_ = signal;
    if (link_) link_->report(*outcome_);
  }

  // Signals each child once, orphans as they are adopted, and kills them after the grace period.
  // A shell outlives SIGINT until its command ends, so that goes to all descendants at once.
  void end_children() {
    std::set<pid_t> asked;
    std::optional<Deadline> give_up;
    for (siginfo_t any{}; waitid(P_ALL, 0, &any, WEXITED | WNOHANG | WNOWAIT) == 0;) {
      std::vector<pid_t> children = find_children(stop_signal_ == SIGINT && asked.empty());
      for (const auto& [child, local] : running_) children.push_back(child);
      if (kill_at_.passed() && !give_up) give_up = Deadline(timeouts::kAfterKill);
      for (const pid_t child : children) {
        const bool has_it = group_has_signal_ && getpgid(child) == getpgrp();
        if (asked.insert(child).second && !has_it) kill(child, stop_signal_);
        if (give_up) kill(child, SIGKILL);
      }
      if (give_up && give_up->passed()) return;
      await(timeouts::kSupervisorPoll);
    }
  }

  const SpawnRequest& request_;
  const sigset_t& watched_;
  const sigset_t& mask_;
  pid_t caller_ = getppid();
  struct sigaction on_child_ {};
  Descriptor port_;
  std::optional<SupervisorLink> link_;
  // The end barrier. The second gate is local rank 0's, and the first that of the other workers.
  std::array<ExitGate, 2> gates_;
  std::vector<Report> reports_;
  // The local rank of each worker that has not been collected.
  std::map<pid_t, int> running_;

  // The failure of a worker that had lost a peer, which is the job's only if no other comes.
  std::optional<Outcome> held_failure_;
  Deadline hold_until_{0};
  std::optional<Outcome> outcome_;
  Deadline kill_at_{0};
  int stop_signal_ = 0;
  bool group_has_signal_ = false;
};

}  // namespace

Outcome supervise(const SpawnRequest& request, const sigset_t& watched, const sigset_t& mask) {
  return Supervisor(request, watched, mask).run();
}

}  // namespace shardwise::launch
