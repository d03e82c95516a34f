// The caller's side of spawn: it forks the supervisor, passes signals on to it, and reads its
// report.
#include "launch/spawn.hpp"

#include <dlfcn.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include <atomic>
#include <mutex>

#include "core/deadline.hpp"
#include "core/device.hpp"
#include "core/timeouts.hpp"
#include "launch/report.hpp"
#include "launch/stop_signals.hpp"
#include "launch/supervisor.hpp"
#include "net/frame.hpp"

namespace shardwise::launch {
namespace {

// The first two only warn the workers, and the others end the job.
constexpr std::array kPassedOn = {SIGUSR1, SIGUSR2, SIGINT, SIGTERM, SIGHUP};
constexpr size_t kWarnings = 2;

// While any thread is in spawn, these signals are only noted. The last to leave gives the program
// its own handlers back, and raises again what has ended the job, so that it has its usual effect.
// A warning goes to the program's own handler at once.
class SignalCatcher {
 public:
  SignalCatcher() {
    const std::lock_guard lock(mutex);
    if (users_++ > 0) return;
    caught = 0;
    struct sigaction noting {};
    noting.sa_sigaction = note;
    noting.sa_flags = SA_RESTART | SA_SIGINFO;
    for (size_t i = 0; i < kPassedOn.size(); ++i) {
      sigaction(kPassedOn[i], nullptr, &before_[i]);
      // Under nohup, a hang-up is to be ignored.
      if (before_[i].sa_handler != SIG_IGN) sigaction(kPassedOn[i], &noting, nullptr);
    }
  }

  ~SignalCatcher() {
    std::unique_lock lock(mutex);
    if (--users_ > 0) return;
    undo();
    const int signal = caught;
    lock.unlock();
    if (signal != 0) raise(signal);
  }

  // Gives the program its own handlers back.
  static void undo() {
    users_ = 0;
    for (size_t i = 0; i < kPassedOn.size(); ++i) sigaction(kPassedOn[i], &before_[i], nullptr);
  }

  // Returns the signals that the supervisor waits for.
  static sigset_t watched() {
    sigset_t signals;
    sigemptyset(&signals);
    for (const int signal : {SIGCHLD, orphan_signal()}) sigaddset(&signals, signal);
    for (size_t i = 0; i < kPassedOn.size(); ++i) {
      if (before_[i].sa_handler != SIG_IGN) sigaddset(&signals, kPassedOn[i]);
    }
    return signals;
  }

  static inline std::mutex mutex;
  static inline std::atomic<int> caught = 0;
  // How often each warning has come.
  static inline std::array<std::atomic<unsigned>, kWarnings> warnings{};

 private:
  static void note(int signal, siginfo_t* info, void* context) {
    const size_t index = std::ranges::find(kPassedOn, signal) - kPassedOn.begin();
    if (index >= kWarnings) {
      caught = signal;
      return;
    }
    ++warnings[index];
    call_handler(before_[index], signal, info, context);
  }

  static inline int users_ = 0;
  static inline std::array<struct sigaction, kPassedOn.size()> before_{};
};

// CUDA's driver answers "not initialized" until anything in the process has initialized it.
bool is_cuda_initialized() {
  void* driver = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
  if (driver == nullptr) return has_used_cuda();
  const auto count_gpus = reinterpret_cast<int (*)(int*)>(dlsym(driver, "cuDeviceGetCount"));
  int count = 0;
  const bool answers = count_gpus != nullptr && count_gpus(&count) == 0;
  dlclose(driver);
  return answers || has_used_cuda();
}

[[noreturn]] void run_supervisor(const SpawnRequest& request, pid_t caller, const sigset_t& watched,
                                 const sigset_t& mask, const Report& report) {
  prctl(PR_SET_PDEATHSIG, orphan_signal());
  if (getppid() != caller) _exit(1);  // It died before that could take effect.
  try {
    const Outcome o = supervise(request, watched, mask);
    report.write(net::pack(o.status, o.exit_status, o.message), o.bytes);
  } catch (...) {
    const Error error = as_error(std::current_exception());
    report.write(net::pack(error.status(), 1, std::string_view(error.what())));
  }
  _exit(0);
}

pid_t fork_supervisor(const SpawnRequest& request, const Report& report) noexcept {
  std::fflush(nullptr);  // Or each worker would print the buffered output again.
  std::unique_lock lock(SignalCatcher::mutex);
  const sigset_t watched = SignalCatcher::watched();
  sigset_t mask;
  pthread_sigmask(SIG_BLOCK, &watched, &mask);
  const pid_t caller = getpid();
  const pid_t supervisor = fork();
  if (supervisor == 0) {
    SignalCatcher::undo();
    lock.unlock();
    run_supervisor(request, caller, watched, mask, report);
  }
  pthread_sigmask(SIG_SETMASK, &mask, nullptr);
  return supervisor;
}

}  // namespace

Outcome spawn(const SpawnRequest& request) {
  if (is_cuda_initialized()) {
    fail(Status::kOrder, "CUDA has been initialized in this process, and a forked worker could ",
         "not use it. Call sw_spawn before anything uses CUDA, or spawn fresh processes with ",
         "`shardwise run`, or in Python with start_method=\"spawn\".");
  }
  const Report report;
  const SignalCatcher catcher;
  std::array<unsigned, kWarnings> warned{};
  std::ranges::copy(SignalCatcher::warnings, warned.begin());
  const pid_t supervisor = fork_supervisor(request, report);
  if (supervisor < 0) fail_system("start the workers");

  // A signal may go to any thread, so this one cannot sleep until it comes.
  bool has_passed_on = false;
  for (const Stopwatch waited; waitpid(supervisor, nullptr, WNOHANG) == 0;) {
    const int signal = SignalCatcher::caught;
    if (signal != 0 && !std::exchange(has_passed_on, true)) kill(supervisor, signal);
    for (size_t i = 0; i < kWarnings; ++i) {
      const unsigned count = SignalCatcher::warnings[i];
      if (std::exchange(warned[i], count) != count) kill(supervisor, kPassedOn[i]);
    }
    timeouts::kSpawnPoll.sleep(waited.seconds());
  }

  std::string bytes = report.read();
  if (bytes.empty()) fail(Status::kSystem, "the process that watched the workers was killed");
  net::Unpacker in(bytes);
  Outcome outcome{in.take<Status>(), in.take<int>(), std::string(in.text())};
  bytes.erase(0, net::pack(outcome.status, outcome.exit_status, outcome.message).size());
  outcome.bytes = std::move(bytes);
  return outcome;
}

}  // namespace shardwise::launch
