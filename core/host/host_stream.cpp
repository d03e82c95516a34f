// A host stream's queue and thread, and the set of live streams.
#include "core/host/host_stream.hpp"

#include <unordered_set>
#include <utility>

#include "core/deadline.hpp"
#include "core/host/fork.hpp"

namespace shardwise {
namespace {

// The host streams of this process. A stream crosses the C API as void*, so only this set tells it
// from a CUDA stream or a freed one. A forked child has none, since it lacks their threads.
struct LiveStreams {
  std::mutex mutex;
  std::unordered_set<const void*> all;
};

LiveStreams& live_streams() { return process_local<LiveStreams>(); }

}  // namespace

HostStream::HostStream() {
  const std::lock_guard lock(live_streams().mutex);
  // The entry is allocated first, because nothing may throw once the thread has started.
  auto entry = std::unordered_set<const void*>{this};
  live_streams().all.reserve(live_streams().all.size() + 1);
  thread_ = std::thread([this] { run_thread(); });
  live_streams().all.merge(entry);
}

HostStream::~HostStream() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  pushed_.notify_one();
  thread_.join();
  const std::lock_guard lock(live_streams().mutex);
  live_streams().all.erase(this);
}

HostStream& HostStream::from(Stream stream) {
  const std::lock_guard lock(live_streams().mutex);
  require(live_streams().all.contains(stream.handle),
          "work on the host takes NULL or a stream from this process's sw_stream_create, and this "
          "is neither");
  return *static_cast<HostStream*>(stream.handle);
}

void HostStream::push(Work work, OnSkip on_skip) {
  {
    const std::lock_guard lock(mutex_);
    tasks_.push_back({std::move(work), std::move(on_skip)});
    ++pushed_count_;
  }
  pushed_.notify_one();
}

void HostStream::check_not_own_thread() const {
  if (std::this_thread::get_id() != thread_.get_id()) return;
  fail(Status::kOrder, "a function that a stream runs cannot wait for that stream");
}

bool HostStream::wait(double seconds) {
  check_not_own_thread();
  std::unique_lock lock(mutex_);
  const uint64_t goal = pushed_count_;
  const auto done = [&] { return done_count_ >= goal; };
  if (!progressed_.wait_until(lock, Deadline(seconds).end(), done)) return false;
  if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
  return true;
}

void HostStream::run_thread() {
  std::unique_lock lock(mutex_);
  while (true) {
    pushed_.wait(lock, [this] { return stopping_ || !tasks_.empty(); });
    if (tasks_.empty()) return;
    Task task = std::move(tasks_.front());
    tasks_.pop_front();
    const std::exception_ptr earlier_failure = failure_;
    std::exception_ptr new_failure;
    lock.unlock();
    try {
      if (!earlier_failure) task.work();
      if (earlier_failure && task.on_skip) task.on_skip(earlier_failure);
    } catch (...) {
      new_failure = std::current_exception();
    }
    task = {};  // What the task owns is freed outside the lock.
    lock.lock();
    if (new_failure) failure_ = new_failure;
    ++done_count_;
    progressed_.notify_all();
  }
}

}  // namespace shardwise
