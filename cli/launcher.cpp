#include "launcher.hpp"

#include <fcntl.h>
#include <netinet/in.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <chrono>
#include <csignal>
#include <cstring>
#include <iostream>
#include <map>
#include <optional>
#include <system_error>

namespace shardwise::cli {
namespace {

using Clock = std::chrono::steady_clock;

// Between asking ranks to stop and killing them.
constexpr std::chrono::seconds kGrace(3);
// The shell's statuses.
constexpr int kCannotRun = 127;
constexpr int kSignalBase = 128;

void check(bool succeeded, const char* action) {
  if (!succeeded) throw std::system_error(errno, std::generic_category(), action);
}

// The port names the job. It stays bound until we exit, so that no other job is given it, but we
// do not listen, so that a rank still can (PyTorch's store does).
int reserve_port() {
  const int holder = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
  sockaddr_in address{};
  address.sin_family = AF_INET;
  auto* generic = reinterpret_cast<sockaddr*>(&address);
  socklen_t size = sizeof address;
  const int yes = 1;
  check(holder >= 0 && bind(holder, generic, size) == 0 &&
            getsockname(holder, generic, &size) == 0 &&
            setsockopt(holder, SOL_SOCKET, SO_REUSEADDR, &yes, sizeof yes) == 0,
        "cannot reserve a port");
  return ntohs(address.sin_port);
}

void set_variable(const char* name, int value) { setenv(name, std::to_string(value).c_str(), 1); }

class Job {
 public:
  Job() {
    std::signal(SIGCHLD, SIG_DFL);  // If our parent ignored it, there would be no statuses.
    sigemptyset(&watched_);
    for (const int signal : {SIGCHLD, SIGINT, SIGTERM, SIGHUP}) {
      struct sigaction action {};
      sigaction(signal, nullptr, &action);
      // Under nohup, a hang-up is to be ignored.
      if (signal != SIGHUP || action.sa_handler != SIG_IGN) sigaddset(&watched_, signal);
    }
    sigprocmask(SIG_BLOCK, &watched_, &inherited_);
  }

  // Returns whether the program started.
  bool start(int rank, const std::vector<char*>& arguments) {
    set_variable("RANK", rank);
    set_variable("LOCAL_RANK", rank);
    std::array<int, 2> report{};
    check(pipe2(report.data(), O_CLOEXEC) == 0, "cannot make a pipe");
    const pid_t launcher = getpid();
    const pid_t child = fork();
    check(child >= 0, "cannot start a rank");
    if (child == 0) {
      prctl(PR_SET_PDEATHSIG, SIGKILL);
      if (getppid() != launcher) _exit(kCannotRun);  // It died before that could take effect.
      sigprocmask(SIG_SETMASK, &inherited_, nullptr);
      execvp(arguments[0], arguments.data());
      const int code = errno;
      [[maybe_unused]] const ssize_t written = write(report[1], &code, sizeof code);
      _exit(kCannotRun);
    }
    ranks_[child] = rank;
    close(report[1]);
    int code = 0;
    const bool started = read(report[0], &code, sizeof code) <= 0;
    close(report[0]);
    if (!started) {
      stop(kCannotRun, SIGTERM, std::string("cannot run ") + arguments[0] + ": " + strerror(code));
    }
    return started;
  }

  int finish() {
    while (!ranks_.empty()) {
      siginfo_t event{};
      const timespec tick{0, 100'000'000};
      const int signal = sigtimedwait(&watched_, &event, kill_at_ ? &tick : nullptr);
      if (signal == SIGCHLD) {
        reap(event.si_pid);  // The one that ended first, if several have.
        while (reap(-1)) {
        }
      } else if (signal > 0) {
        // The terminal has already sent its Ctrl-C to the ranks.
        stop(kSignalBase + signal, event.si_code == SI_KERNEL ? 0 : signal, strsignal(signal));
      }
      if (kill_at_ && Clock::now() >= *kill_at_) signal_all(SIGKILL);
    }
    return status_;
  }

 private:
  bool reap(pid_t which) {
    int status = 0;
    const pid_t child = waitpid(which, &status, WNOHANG);
    const auto entry = ranks_.extract(child);
    if (entry.empty()) return child > 0;
    const std::string rank = "rank " + std::to_string(entry.mapped());
    if (WIFSIGNALED(status)) {
      const int signal = WTERMSIG(status);
      stop(kSignalBase + signal, SIGTERM,
           rank + " was killed by signal " + std::to_string(signal) + " (" + strsignal(signal) +
               ")");
    } else if (const int code = WEXITSTATUS(status); code != 0) {
      stop(code, SIGTERM, rank + " exited with status " + std::to_string(code));
    }
    return true;
  }

  // Only the first reason counts: what follows is its consequence.
  void stop(int status, int signal, const std::string& reason) {
    if (kill_at_) return;
    status_ = status;
    kill_at_ = Clock::now() + kGrace;
    std::cerr << "shardwise: " + reason + "\n";
    signal_all(signal);
  }

  void signal_all(int signal) const {
    for (const auto& [child, rank] : ranks_) kill(child, signal);
  }

  sigset_t watched_{};
  sigset_t inherited_{};
  std::map<pid_t, int> ranks_;
  std::optional<Clock::time_point> kill_at_;
  int status_ = 0;
};

}  // namespace

int launch(int ranks, std::vector<std::string> command) {
  std::vector<char*> arguments;
  arguments.reserve(command.size() + 1);
  for (std::string& word : command) arguments.push_back(word.data());
  arguments.push_back(nullptr);

  set_variable("WORLD_SIZE", ranks);
  set_variable("LOCAL_WORLD_SIZE", ranks);
  setenv("MASTER_ADDR", "127.0.0.1", 1);
  set_variable("MASTER_PORT", reserve_port());

  Job job;
  for (int rank = 0; rank < ranks && job.start(rank, arguments); ++rank) {
  }
  return job.finish();
}

}  // namespace shardwise::cli
