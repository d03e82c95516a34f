// The threads that run a worker's handlers.
//
// A running handler holds one of a fixed number of slots. One that waits for another worker gives
// its slot up meanwhile, and the pool starts a thread for the next job if none is idle. So nested
// calls cannot starve each other, however few the slots. A handler whose wait has ended gets a slot
// before any new job does.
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

  explicit HandlerPool(int slots);
  ~HandlerPool() { stop(); }

  // A nested job is one that a handler somewhere waits for. It goes first.
  void add(Job job, bool is_nested);
  // Drops the jobs that have not begun, and waits for the others.
  void stop();

  // Whether the calling thread belongs to any pool, and whether it belongs to this one.
  static bool is_this_thread();
  bool has_this_thread() const;

  // For as long as it lives, the handler on this thread, if there is one, holds no slot.
  class Waiting {
   public:
    Waiting();
    ~Waiting();
    Waiting(const Waiting&) = delete;
  };

 private:
  bool can_begin_job() const;
  void dispatch();
  void serve();

  const int slots_;
  std::mutex mutex_;
  std::condition_variable job_ready_;
  std::condition_variable slot_freed_;
  std::deque<Job> nested_;
  std::deque<Job> plain_;
  // Handlers that hold a slot, that have given theirs up, and those of the latter that want it
  // back.
  int running_ = 0;
  int waiting_ = 0;
  int resuming_ = 0;
  // Threads without a job.
  int idle_ = 0;
  bool is_stopping_ = false;
  std::vector<std::thread> threads_;
};

}  // namespace shardwise::rpc
