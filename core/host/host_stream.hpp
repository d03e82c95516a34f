// The host's counterpart of a CUDA stream.
#pragma once

#include <condition_variable>
#include <deque>
#include <exception>
#include <functional>
#include <mutex>
#include <thread>

#include "core/device.hpp"

namespace shardwise {

// A queue of work with a thread of its own. After a failure it skips work, whose inputs would be
// wrong, until wait has reported that failure.
class HostStream {
 public:
  using Work = std::function<void()>;
  // Is called in place of work that is skipped, with the earlier failure. It must not throw.
  using OnSkip = std::function<void(const std::exception_ptr&)>;

  HostStream();
  // Waits for the queued work.
  ~HostStream();

  // Returns the HostStream that `stream` refers to, or throws if it is not a live one.
  static HostStream& from(Stream stream);

  void push(Work work, OnSkip on_skip = nullptr);
  // Returns whether the work pushed so far was done within `seconds`.
  bool wait(double seconds);
  // Throws on the stream's own thread, which can neither wait for the stream nor destroy it.
  void check_not_own_thread() const;

 private:
  struct Task {
    Work work;
    OnSkip on_skip;
  };

  void run_thread();

  std::mutex mutex_;
  std::condition_variable pushed_;
  std::condition_variable progressed_;
  std::deque<Task> tasks_;
  uint64_t pushed_count_ = 0;
  uint64_t done_count_ = 0;
  std::exception_ptr failure_;
  bool stopping_ = false;
  std::thread thread_;
};

// Runs `work` in its turn on a host stream, or at once on the null stream.
template <class Work>
void submit(Stream stream, Work&& work) {
  if (stream.handle == nullptr) return work();
  HostStream::from(stream).push(std::forward<Work>(work));
}

}  // namespace shardwise
