#include "launch/supervisor.hpp"

#include <fcntl.h>
#include <netinet/in.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include <cstring>
#include <map>

#include "comm/exit_hook.hpp"
#include "comm/failure_note.hpp"
#include "core/deadline.hpp"
#include "core/host/at_exit.hpp"
#include "launch/descendants.hpp"
#include "launch/report.hpp"
#include "launch/supervisor_link.hpp"

namespace shardwise::launch {
namespace {

// How a shell reports a signal.
constexpr int kSignalBase = 128;
// How long the failure of a worker that has lost a peer waits for that peer's own.
constexpr double kBlameSeconds = 3;
// How long the other machines are given to learn of a failure.
constexpr double kTellingSeconds = 3;
// For processes that not even SIGKILL ends.
constexpr double kLastPatience = 5;

// The port names the job. It stays bound until we exit, so that no other job is given it, but we
// do not listen, so that a rank still can (PyTorch's store does).
net::Endpoint reserve_port(Descriptor& holder) {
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

// Workers wait at it, asleep, until the keeper opens it.
class Gate {
 public:
  Gate() {
    std::array<int, 2> ends{};
    if (pipe2(ends.data(), O_CLOEXEC) != 0) fail_system("make a pipe");
    waiting_ = Descriptor(ends[0]);
    bar_ = Descriptor(ends[1]);
  }

  void lift() { bar_ = {}; }
  void wait() const {
    for (char byte = 0; read(waiting_.get(), &byte, 1) < 0 && errno == EINTR;) {
    }
  }

 private:
  Descriptor waiting_;
  Descriptor bar_;
};

Outcome interrupted_by(int signal) {
  return {Status::kWorker,
          kSignalBase + signal,
          cat("the launcher got signal ", signal, " (", strsignal(signal), ")"),
          {}};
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
      const net::Endpoint master = request_.master ? *request_.master : reserve_port(port_);
      struct sigaction by_default {};  // If the caller ignores SIGCHLD, there would be no statuses.
      sigaction(SIGCHLD, &by_default, &on_child_);
      prctl(PR_SET_CHILD_SUBREAPER, 1);
      for (int local = 0; local < request_.workers; ++local) start(local, master);
      prctl(PR_SET_NAME, "sw-keeper");  // Whoever kills the caller by its name should spare us.
      link_->start([] { kill(getpid(), SIGCHLD); });
    } catch (const std::exception&) {
      const Error error = as_error(std::current_exception());
      stop({error.status(), 1, error.what(), {}}, SIGTERM);
    }
    while (!outcome_ && !is_finished()) await(suspect_ ? 0.02 : 60);
    if (!outcome_) return {{}, 0, {}, reports_[0].read()};
    const Deadline telling(kTellingSeconds);
    clear_out();
    while (link_ && !link_->is_failure_known() && !telling.passed()) await(0.02);
    return std::move(*outcome_);
  }

 private:
  void start(int local, const net::Endpoint& master) {
    const std::string report = reports_.emplace_back().path();
    const pid_t keeper = getpid();
    const pid_t child = fork();
    if (child < 0) fail_system("start a worker");
    if (child > 0) return static_cast<void>(running_[child] = local);

    prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (getppid() != keeper) _exit(1);  // It died before that could take effect.
    int status = 1;
    try {
      set_variables(local, master, report);
      status = be_worker(local);
    } catch (...) {
      // Even the message could not be passed on.
    }
    _exit(status);
  }

  void set_variables(int local, const net::Endpoint& master, const std::string& report) const {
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

  int be_worker(int local) {
    const Report report = std::move(reports_.back());
    reports_.clear();
    for (Gate& gate : gates_) gate.lift();
    const pid_t keeper = getppid();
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
    if (status != 0) return report.write(result), status % 256 != 0 ? status : 1;
    ExitHook::say(false);
    report.set(Report::kHasReturned);
    kill(keeper, SIGCHLD);
    gates_[local == 0].wait();
    return 0;
  }

  // The end barrier: nobody leaves until all are done, and rank 0 not until the others have left.
  bool is_finished() {
    if (suspect_) return false;
    for (const auto& [child, local] : running_) {
      if (!reports_[local].has(Report::kHasReturned)) return false;
    }
    if (!link_->is_past_barrier()) return false;
    gates_[0].lift();
    const bool only_first =
        running_.empty() || (running_.size() == 1 && running_.begin()->second == 0);
    if (!only_first || !link_->may_leave()) return false;
    gates_[1].lift();
    return running_.empty();
  }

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
      stop({Status::kPeer, 1, cat("the launcher of machine ", request_.machine, " was killed"), {}},
           SIGKILL);
      kill_at_ = Deadline(0);
    } else if (signal > 0 && signal != SIGUSR1 && signal != SIGUSR2) {
      // What does not come from the caller went to the whole process group, as Ctrl-C does.
      if (!outcome_) group_is_asked_ = event.si_code == SI_KERNEL || event.si_pid != caller_;
      stop(interrupted_by(signal), signal);
    }
    if (const auto elsewhere = link_ ? link_->failure() : std::nullopt) stop(*elsewhere, SIGTERM);
    if (suspect_ && (blame_at_.passed() || (running_.empty() && request_.machines == 1))) {
      stop(*suspect_, SIGTERM);
    }
  }

  bool reap(pid_t which) {
    int status = 0;
    const pid_t child = which != 0 ? waitpid(which, &status, WNOHANG) : 0;
    const auto entry = running_.extract(child);
    if (entry.empty() || status == 0 || outcome_) return child > 0;

    const Report& report = reports_[entry.mapped()];
    Outcome failure{Status::kWorker,
                    WEXITSTATUS(status),
                    cat("rank ", link_->first_rank() + entry.mapped()),
                    {}};
    if (WIFSIGNALED(status)) {
      failure.exit_status = kSignalBase + WTERMSIG(status);
      failure.message +=
          cat(" was killed by signal ", WTERMSIG(status), " (", strsignal(WTERMSIG(status)), ")");
    } else {
      failure.bytes = report.read();
      failure.message += cat(" exited with status ", failure.exit_status,
                             failure.bytes.empty() ? "" : ": ", abridged(failure.bytes));
    }
    // An exception that nothing catches aborts. No other signal follows from an error.
    if (!report.has(Report::kLostPeer) || (WIFSIGNALED(status) && WTERMSIG(status) != SIGABRT)) {
      if (suspect_)
        failure.message += cat("\nEarlier, having lost a peer, ", abridged(suspect_->message));
      stop(std::move(failure), SIGTERM);
    } else if (!suspect_) {
      suspect_ = std::move(failure);
      blame_at_ = Deadline(kBlameSeconds);
    }
    return true;
  }

  // Only the first reason counts: what follows is its consequence.
  void stop(Outcome reason, int signal) {
    if (outcome_) return;
    outcome_ = std::move(reason);
    kill_at_ = Deadline(request_.grace);
    stop_signal_ = signal;
    if (link_) link_->report(*outcome_);
  }

  // Each child is asked once, orphans as they come to us, and is killed when the grace is over.
  // A shell outlives SIGINT until its command ends, so that goes to all descendants at once.
  void clear_out() {
    std::set<pid_t> asked;
    std::optional<Deadline> give_up;
    for (siginfo_t any{}; waitid(P_ALL, 0, &any, WEXITED | WNOHANG | WNOWAIT) == 0; await(0.02)) {
      std::vector<pid_t> children = find_children(stop_signal_ == SIGINT && asked.empty());
      for (const auto& [child, local] : running_) children.push_back(child);
      if (kill_at_.passed() && !give_up) give_up = Deadline(kLastPatience);
      for (const pid_t child : children) {
        const bool has_it = group_is_asked_ && getpgid(child) == getpgrp();
        if (asked.insert(child).second && !has_it) kill(child, stop_signal_);
        if (give_up) kill(child, SIGKILL);
      }
      if (give_up && give_up->passed()) return;
    }
  }

  const SpawnRequest& request_;
  const sigset_t& watched_;
  const sigset_t& mask_;
  pid_t caller_ = getppid();
  struct sigaction on_child_ {};
  Descriptor port_;
  std::optional<SupervisorLink> link_;
  // For the other workers, and for local rank 0.
  std::array<Gate, 2> gates_;
  std::vector<Report> reports_;
  std::map<pid_t, int> running_;

  std::optional<Outcome> suspect_;
  Deadline blame_at_{0};
  std::optional<Outcome> outcome_;
  Deadline kill_at_{0};
  int stop_signal_ = 0;
  bool group_is_asked_ = false;
};

}  // namespace

Outcome keep(const SpawnRequest& request, const sigset_t& watched, const sigset_t& mask) {
  return Supervisor(request, watched, mask).run();
}

}  // namespace shardwise::launch
