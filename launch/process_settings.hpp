// Changes a process's settings for the supervisor, and gives the caller's back to each worker.
#pragma once

#include <sys/prctl.h>
#include <sys/resource.h>

#include <array>
#include <csignal>

namespace shardwise::launch {

class ProcessSettings {
 public:
  explicit ProcessSettings(const sigset_t& mask) : mask_(mask) {
    struct sigaction action {};  // If the caller ignores SIGCHLD, there would be no statuses.
    sigaction(SIGCHLD, &action, &on_child_);
    action.sa_handler = SIG_IGN;  // A snapshot past `ulimit -f` is to be an error.
    sigaction(SIGXFSZ, &action, &on_file_size_);
    // Each other machine takes a socket, and each rank a few files.
    getrlimit(RLIMIT_NOFILE, &files_);
    const rlimit most{files_.rlim_max, files_.rlim_max};
    setrlimit(RLIMIT_NOFILE, &most);
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    prctl(PR_GET_NAME, name_.data());
    prctl(PR_SET_NAME, "sw-supervisor");  // Whoever kills the caller by name should spare this.
  }

  void restore_in_worker() const {
    sigaction(SIGCHLD, &on_child_, nullptr);
    sigaction(SIGXFSZ, &on_file_size_, nullptr);
    setrlimit(RLIMIT_NOFILE, &files_);
    prctl(PR_SET_NAME, name_.data());
    sigprocmask(SIG_SETMASK, &mask_, nullptr);
  }

 private:
  const sigset_t& mask_;
  struct sigaction on_child_ {};
  struct sigaction on_file_size_ {};
  rlimit files_{};
  std::array<char, 16> name_{};
};

}  // namespace shardwise::launch
