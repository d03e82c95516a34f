// The threads that run a worker's handlers. Only so many handlers run at once, but one that waits
// for another worker gives up its turn meanwhile, so nested calls cannot starve each other.
#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

namespace shardwise::rpc {

constexpr int kMaxWaitingHandlers = 256;

class HandlerPool {
 public:
  using Job = std::function<void()>;

  explicit HandlerPool(int turns);
  ~HandlerPool() { stop(); }

  // A nested job is one that a handler somewhere waits for. It goes first.
  void add(Job job, bool is_nested);
  // Drops the jobs that have not begun, and waits for the others.
  void stop();

  // Whether this thread is of any crew, and of this one.
  static bool is_this_thread();
  bool has_this_thread() const;

  // For as long as it lives, the handler on this thread, if there is one, holds no turn.
  class Break {
   public:
    Break();
    ~Break();
    Break(const Break&) = delete;
  };

 private:
  bool has_work() const;
  void staff();
  void serve();

  const int turns_;
  std::mutex mutex_;
  std::condition_variable posted_;
  std::condition_variable freed_;
  std::deque<Job> nested_;
  std::deque<Job> plain_;
  int running_ = 0;
  int waiting_ = 0;
  int resuming_ = 0;
  int idle_ = 0;
  bool is_stopping_ = false;
  std::vector<std::thread> threads_;
};

}  // namespace shardwise::rpc
