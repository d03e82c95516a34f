// The pool's worker threads. The caller posts a job and wakes them, and then every thread claims
// runs of iterations from one atomic counter until none are left. The pool runs one job at a time.
#include "core/host/thread_pool.hpp"

#include <algorithm>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "core/host/fork.hpp"

namespace shardwise {

class ThreadPool::Workers : public Origin {
 public:
  explicit Workers(int threads) : threads_(threads) {}
  ~Workers();

  bool try_in_parallel(size_t count, const std::function<void(size_t)>& body);

 private:
  struct Job {
    const std::function<void(size_t)>& body;
    size_t count;
    std::atomic<size_t> next = 0;
  };

  void work_on(Job& job) const;
  void run_thread();

  const int threads_;
  std::mutex caller_mutex_;
  std::mutex mutex_;
  std::condition_variable posted_;
  std::condition_variable finished_;
  Job* job_ = nullptr;
  int busy_ = 0;
  bool stopping_ = false;
  std::vector<std::thread> spawned_;
};

ThreadPool::ThreadPool(int threads) : threads_(threads), workers_(new Workers(threads)) {}

ThreadPool::~ThreadPool() {
  if (!workers_.load()->is_inherited()) delete workers_.load();
}

bool ThreadPool::try_in_parallel(size_t count, const std::function<void(size_t)>& body) {
  if (Workers* old = workers_; old->is_inherited()) {
    auto replacement = std::make_unique<Workers>(threads_);
    if (workers_.compare_exchange_strong(old, replacement.get()))
      static_cast<void>(replacement.release());
  }
  return workers_.load()->try_in_parallel(count, body);
}

ThreadPool::Workers::~Workers() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  posted_.notify_all();
  for (std::thread& thread : spawned_) thread.join();
}

bool ThreadPool::Workers::try_in_parallel(size_t count, const std::function<void(size_t)>& body) {
  const std::unique_lock exclusive(caller_mutex_, std::try_to_lock);
  if (!exclusive) return false;
  try {
    while (spawned_.size() + 1 < static_cast<size_t>(threads_)) {
      spawned_.emplace_back([this] { run_thread(); });
    }
  } catch (const std::system_error&) {
    // Out of threads: those that exist do the work, with the same result.
  }

  Job job{body, count};
  std::unique_lock lock(mutex_);
  job_ = &job;
  lock.unlock();
  posted_.notify_all();
  work_on(job);
  lock.lock();
  job_ = nullptr;
  finished_.wait(lock, [this] { return busy_ == 0; });
  return true;
}

// Claims and runs iterations of `job`. Each run is a fraction of what is left: long runs suit the
// prefetcher, and short ones at the end let the threads finish together.
void ThreadPool::Workers::work_on(Job& job) const {
  for (size_t first = job.next; first < job.count;) {
    const size_t run = std::max<size_t>(1, (job.count - first) / 4 / threads_);
    if (!job.next.compare_exchange_weak(first, first + run)) continue;
    for (size_t i = first; i < first + run; ++i) job.body(i);
    first = job.next;
  }
}

void ThreadPool::Workers::run_thread() {
  std::unique_lock lock(mutex_);
  while (true) {
    posted_.wait(lock, [this] { return stopping_ || (job_ && job_->next < job_->count); });
    if (stopping_) return;
    Job& job = *job_;
    ++busy_;
    lock.unlock();
    work_on(job);
    lock.lock();
    if (--busy_ == 0) finished_.notify_one();
  }
}

}  // namespace shardwise
