#include "core/host/host_stream.hpp"

#include <pthread.h>

#include <unordered_set>
#include <utility>

#include "core/deadline.hpp"

namespace shardwise {
namespace {

// A stream crosses the API as void*, so only this tells it from a CUDA stream or a freed one.
struct LiveStreams {
  std::mutex mutex;
  std::unordered_set<const void*> all;
  // So that a leak checker sees it.
  const LiveStreams* parents = nullptr;
};

LiveStreams& live_streams() {
  // Never freed: streams may be destroyed during exit. A forked child has none of their threads.
  static LiveStreams* streams = (pthread_atfork(nullptr, nullptr,
                                                [] {
                                                  streams = new LiveStreams{{}, {}, streams};
                                                }),
                                 new LiveStreams);
  return *streams;
}

}  // namespace

HostStream::HostStream() {
  const std::lock_guard lock(live_streams().mutex);
  auto entry = std::unordered_set<const void*>{this};
  live_streams().all.reserve(live_streams().all.size() + 1);
  thread_ = std::thread([this] { drain(); });
  live_streams().all.merge(entry);  // Cannot throw, which would abandon the thread.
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

void HostStream::refuse_own_thread() const {
  if (std::this_thread::get_id() != thread_.get_id()) return;
  fail(Status::kOrder, "a function that a stream runs cannot wait for that stream");
}

bool HostStream::wait(double seconds) {
  refuse_own_thread();
  std::unique_lock lock(mutex_);
  const uint64_t goal = pushed_count_;
  const auto done = [&] { return done_count_ >= goal; };
  if (!progressed_.wait_until(lock, Deadline(seconds).end(), done)) return false;
  if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
  return true;
}

void HostStream::drain() {
  std::unique_lock lock(mutex_);
  while (true) {
    pushed_.wait(lock, [this] { return stopping_ || !tasks_.empty(); });
    if (tasks_.empty()) return;
    Task task = std::move(tasks_.front());
    tasks_.pop_front();
    const std::exception_ptr earlier = failure_;
    std::exception_ptr own;
    lock.unlock();
    try {
      if (!earlier) task.work();
      if (earlier && task.on_skip) task.on_skip(earlier);
    } catch (...) {
      own = std::current_exception();
    }
    task = {};
    lock.lock();
    if (own) failure_ = own;
    ++done_count_;
    progressed_.notify_all();
  }
}

}  // namespace shardwise
