#include "core/host/thread_pool.hpp"

#include <algorithm>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "core/host/fork.hpp"

namespace shardwise {

class ThreadPool::Team : public Origin {
 public:
  explicit Team(int threads) : threads_(threads) {}
  ~Team();

  bool try_share(size_t count, const std::function<void(size_t)>& body);

 private:
  struct Job {
    const std::function<void(size_t)>& body;
    size_t count;
    std::atomic<size_t> next = 0;
  };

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

ThreadPool::ThreadPool(int threads) : threads_(threads), team_(new Team(threads)) {}

ThreadPool::~ThreadPool() {
  if (!team_.load()->is_inherited()) delete team_.load();
}

bool ThreadPool::try_share(size_t count, const std::function<void(size_t)>& body) {
  if (Team* old = team_; old->is_inherited()) {
    auto fresh = std::make_unique<Team>(threads_);
    if (team_.compare_exchange_strong(old, fresh.get())) static_cast<void>(fresh.release());
  }
  return team_.load()->try_share(count, body);
}

ThreadPool::Team::~Team() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  posted_.notify_all();
  for (std::thread& helper : helpers_) helper.join();
}

bool ThreadPool::Team::try_share(size_t count, const std::function<void(size_t)>& body) {
  const std::unique_lock turn(caller_mutex_, std::try_to_lock);
  if (!turn) return false;
  try {
    while (helpers_.size() + 1 < static_cast<size_t>(threads_)) {
      helpers_.emplace_back([this] { serve(); });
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
  finished_.wait(lock, [this] { return helping_ == 0; });
  return true;
}

// Runs shrink as the job does: long ones suit the prefetcher, and short ones end together.
void ThreadPool::Team::work_on(Job& job) const {
  for (size_t first = job.next; first < job.count;) {
    const size_t run = std::max<size_t>(1, (job.count - first) / 4 / threads_);
    if (!job.next.compare_exchange_weak(first, first + run)) continue;
    for (size_t i = first; i < first + run; ++i) job.body(i);
    first = job.next;
  }
}

void ThreadPool::Team::serve() {
  std::unique_lock lock(mutex_);
  while (true) {
    posted_.wait(lock, [this] { return stopping_ || (job_ && job_->next < job_->count); });
    if (stopping_) return;
    Job& job = *job_;
    ++helping_;
    lock.unlock();
    work_on(job);
    lock.lock();
    if (--helping_ == 0) finished_.notify_one();
  }
}

}  // namespace shardwise
