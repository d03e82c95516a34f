#include "rpc/handler_pool.hpp"

#include "core/error.hpp"

namespace shardwise::rpc {
namespace {

thread_local HandlerPool* own_crew = nullptr;

}  // namespace

HandlerPool::HandlerPool(int turns) : turns_(turns), idle_(1) {
  threads_.emplace_back([this] { serve(); });
}

bool HandlerPool::is_this_thread() { return own_crew != nullptr; }

bool HandlerPool::has_this_thread() const { return own_crew == this; }

void HandlerPool::add(Job job, bool is_nested) {
  const std::lock_guard lock(mutex_);
  (is_nested ? nested_ : plain_).push_back(std::move(job));
  staff();
}

void HandlerPool::stop() {
  std::unique_lock lock(mutex_);
  is_stopping_ = true;
  posted_.notify_all();
  lock.unlock();
  for (std::thread& thread : threads_) thread.join();
  threads_.clear();
}

// Half of the places for waiting handlers are kept for nested calls.
bool HandlerPool::has_work() const {
  return !is_stopping_ && running_ + resuming_ < turns_ &&
         (!nested_.empty() ||
          (!plain_.empty() && running_ + waiting_ < turns_ + kMaxWaitingHandlers / 2));
}

void HandlerPool::staff() {
  freed_.notify_one();
  if (!has_work()) return;
  if (idle_ > 0) return posted_.notify_one();
  // Without a new thread the job waits for one of those that exist, and its caller has a timeout.
  despite_errors([this] {
    threads_.emplace_back([this] { serve(); });
    ++idle_;
  });
}

void HandlerPool::serve() {
  own_crew = this;
  std::unique_lock lock(mutex_);
  while (true) {
    posted_.wait(lock, [this] { return is_stopping_ || has_work(); });
    if (is_stopping_) return;
    std::deque<Job>& queue = nested_.empty() ? plain_ : nested_;
    Job job = std::move(queue.front());
    queue.pop_front();
    --idle_;
    ++running_;
    staff();
    lock.unlock();
    job();
    job = nullptr;
    lock.lock();
    --running_;
    ++idle_;
    staff();
  }
}

HandlerPool::Break::Break() {
  if (own_crew == nullptr) return;
  const std::lock_guard lock(own_crew->mutex_);
  if (own_crew->waiting_ >= kMaxWaitingHandlers) {
    fail(Status::kUnavailable, "this worker has reached the limit of ", kMaxWaitingHandlers,
         " handlers that wait for other calls at once");
  }
  ++own_crew->waiting_;
  --own_crew->running_;
  own_crew->staff();
}

HandlerPool::Break::~Break() {
  if (own_crew == nullptr) return;
  HandlerPool& crew = *own_crew;
  std::unique_lock lock(crew.mutex_);
  ++crew.resuming_;
  crew.freed_.wait(lock, [&] { return crew.running_ < crew.turns_; });
  --crew.resuming_;
  --crew.waiting_;
  ++crew.running_;
  crew.staff();
}

}  // namespace shardwise::rpc
