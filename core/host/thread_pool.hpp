#pragma once

#include <atomic>
#include <functional>

namespace shardwise {

// Threads that help whichever thread calls for_each, and sleep otherwise.
class ThreadPool {
 public:
  // The caller counts as one of `threads`. The others start when there is first work for them.
  explicit ThreadPool(int threads);
  ~ThreadPool();

  // Calls body(i), which must not throw, for each i below `count`. `bytes` is the traffic of all
  // calls together. Small jobs, and those that find the pool busy, run on the caller alone.
  template <class Body>
  void for_each(size_t count, size_t bytes, const Body& body) {
    if (threads_ > 1 && bytes >= kWorthWaking && try_share(count, std::cref(body))) return;
    for (size_t i = 0; i < count; ++i) body(i);
  }

 private:
  static constexpr size_t kWorthWaking = size_t{1} << 20;

  class Team;

  bool try_share(size_t count, const std::function<void(size_t)>& body);

  const int threads_;
  // A forked child lacks the threads of the team that it inherits, so it leaves that for a new one.
  std::atomic<Team*> team_;
};

}  // namespace shardwise
