// Hands out the slots of a HandlerPool, and starts its threads.
#include "rpc/handler_pool.hpp"

#include <pthread.h>

#include "core/error.hpp"

namespace shardwise::rpc {
namespace {

thread_local HandlerPool* current_pool = nullptr;

}  // namespace

HandlerPool::HandlerPool(int slots) : slots_(slots), idle_(1) {
  threads_.emplace_back([this] { serve(); });
}

bool HandlerPool::is_this_thread() { return current_pool != nullptr; }

bool HandlerPool::has_this_thread() const { return current_pool == this; }

void HandlerPool::add(Job job, bool is_nested) {
  const std::lock_guard lock(mutex_);
  (is_nested ? nested_ : plain_).push_back(std::move(job));
  dispatch();
}

void HandlerPool::stop() {
  std::unique_lock lock(mutex_);
  is_stopping_ = true;
  job_ready_.notify_all();
  lock.unlock();
  for (std::thread& thread : threads_) thread.join();
  threads_.clear();
}

// Whether a job may begin now. Half of kMaxWaitingHandlers is kept for nested calls.
bool HandlerPool::can_begin_job() const {
  return !is_stopping_ && running_ + resuming_ < slots_ &&
         (!nested_.empty() ||
          (!plain_.empty() && running_ + waiting_ < slots_ + kMaxWaitingHandlers / 2));
}

// Wakes whoever can use a free slot: a handler that is resuming, or a thread for the next job.
void HandlerPool::dispatch() {
  slot_freed_.notify_one();
  if (!can_begin_job()) return;
  if (idle_ > 0) return job_ready_.notify_one();
  // Without a new thread the job waits for one of those that exist, and its caller has a timeout.
  despite_errors([this] {
    threads_.emplace_back([this] { serve(); });
    ++idle_;
  });
}

void HandlerPool::serve() {
  pthread_setname_np(pthread_self(), "sw-rpc");  // Or it would inherit that of the network thread.
  current_pool = this;
  std::unique_lock lock(mutex_);
  while (true) {
    job_ready_.wait(lock, [this] { return is_stopping_ || can_begin_job(); });
    if (is_stopping_) return;
    std::deque<Job>& queue = nested_.empty() ? plain_ : nested_;
    Job job = std::move(queue.front());
    queue.pop_front();
    --idle_;
    ++running_;
    dispatch();
    lock.unlock();
    job();
    job = nullptr;
    lock.lock();
    --running_;
    ++idle_;
    dispatch();
  }
}

HandlerPool::Waiting::Waiting() {
  if (current_pool == nullptr) return;
  const std::lock_guard lock(current_pool->mutex_);
  if (current_pool->waiting_ >= kMaxWaitingHandlers) {
    fail(Status::kUnavailable, "this worker has reached the limit of ", kMaxWaitingHandlers,
         " handlers that wait for other calls at once");
  }
  ++current_pool->waiting_;
  --current_pool->running_;
  current_pool->dispatch();
}

HandlerPool::Waiting::~Waiting() {
  if (current_pool == nullptr) return;
  HandlerPool& pool = *current_pool;
  std::unique_lock lock(pool.mutex_);
  ++pool.resuming_;
  pool.slot_freed_.wait(lock, [&] { return pool.running_ < pool.slots_; });
  --pool.resuming_;
  --pool.waiting_;
  ++pool.running_;
  pool.dispatch();
}

}  // namespace shardwise::rpc
