#pragma once

#include <atomic>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

namespace shardwise {

// Threads that help whichever thread calls for_each, and sleep otherwise.
class ThreadPool {
 public:
  // The caller counts as one of `threads`. The others start when there is first work for them.
  explicit ThreadPool(int threads) : threads_(threads) {}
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

  struct Job {
    const std::function<void(size_t)>& body;
    size_t count;
    std::atomic<size_t> next = 0;
  };

  bool try_share(size_t count, const std::function<void(size_t)>& body);
  void work_on(Job& job) const;
  void serve();

  const int threads_;
  std::mutex caller_mutex_;
  std::mutex mutex_;
  std::condition_variable posted_;
  std::condition_variable finished_;
  Job* job_ = nullptr;
  int helping_ = 0;
  bool stopping_ = false;
  std::vector<std::thread> helpers_;
};

}  // namespace shardwise
