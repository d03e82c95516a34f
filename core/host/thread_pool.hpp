// The threads among which the host's kernels divide their loops.
#pragma once

#include <atomic>
#include <functional>

namespace shardwise {

// Runs the iterations of a loop in parallel, on the calling thread and on worker threads that
// otherwise sleep.
class ThreadPool {
 public:
  // The caller counts as one of `threads`. The others start when there is first work for them.
  explicit ThreadPool(int threads);
  ~ThreadPool();

  // Calls body(i), which must not throw, for each i below `count`. `bytes` is the traffic of all
  // calls together. Small jobs, and those that find the pool busy, run on the caller alone.
  template <class Body>
  void for_each(size_t count, size_t bytes, const Body& body) {
    if (threads_ > 1 && bytes >= kMinParallelBytes && try_in_parallel(count, std::cref(body)))
      return;
    for (size_t i = 0; i < count; ++i) body(i);
  }

 private:
  // Below this much traffic, waking the workers costs more than it saves.
  static constexpr size_t kMinParallelBytes = size_t{1} << 20;

  class Workers;

  bool try_in_parallel(size_t count, const std::function<void(size_t)>& body);

  const int threads_;
  // A forked child lacks the threads of the Workers that it inherits, so it makes new ones.
  std::atomic<Workers*> workers_;
};

}  // namespace shardwise
