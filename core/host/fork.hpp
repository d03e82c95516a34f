// What a fork does to the library's objects: the child has their memory, but not their threads.
#pragma once

#include <pthread.h>

namespace shardwise {

// Remembers the process in which it was made, so that an object can tell that it is now a copy in a
// forked child.
class Origin {
 public:
  Origin();
  bool is_inherited() const;

 private:
  int forks_;
};

// `close_in_children` makes forked children close a socket. A child that kept it open would hide
// its parent's death from the other end. `stop_closing_in_children` undoes that, and must be called
// before the socket is closed.
void close_in_children(int fd);
void stop_closing_in_children(int fd);

// Returns this process's own instance of T, as thread_local gives a thread its own. A forked child
// gets a new one. No instance is ever freed, so it can be used during exit.
template <class T>
T& process_local() {
  struct Instance {
    T value;
    // Keeps the parent's instance reachable, or a leak checker would report it.
    const Instance* inherited;
  };
  static auto* instance = new Instance{};
  const auto renew = [] { instance = new Instance{{}, instance}; };
  [[maybe_unused]] static const int registered = pthread_atfork(nullptr, nullptr, renew);
  return instance->value;
}

}  // namespace shardwise
