// The fork handler, which counts forks and closes the parent's sockets in the child.
#include "core/host/fork.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <mutex>
#include <set>

namespace shardwise {
namespace {

// How many forks lie between the first process and this one. It changes only while the process has
// one thread.
int forks = 0;
std::mutex listed_mutex;

std::set<int>& listed() {
  static auto* fds = new std::set<int>;  // Never freed: sockets may be closed during exit.
  return *fds;
}

void enter_child() {
  ++forks;
  for (const int fd : listed()) close(fd);
  listed().clear();
  listed_mutex.unlock();
}

const int registered =
    pthread_atfork([] { listed_mutex.lock(); }, [] { listed_mutex.unlock(); }, enter_child);

}  // namespace

Origin::Origin() : forks_(forks) {}

bool Origin::is_inherited() const { return forks_ != forks; }

void close_in_children(int fd) {
  fcntl(fd, F_SETFD, FD_CLOEXEC);
  const std::lock_guard lock(listed_mutex);
  listed().insert(fd);
}

void stop_closing_in_children(int fd) {
  const std::lock_guard lock(listed_mutex);
  listed().erase(fd);
}

}  // namespace shardwise
