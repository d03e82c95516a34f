// Runs the network thread, and finds the process's endpoint and its listeners.
#include "net/endpoint.hpp"

#include <pthread.h>

namespace shardwise::net {
namespace {

std::mutex current_mutex;
// Never destroyed, since a service may be opened during exit.
std::weak_ptr<Endpoint>& current = *new std::weak_ptr<Endpoint>;

// A forked child has neither its parent's thread nor its sockets, so it forgets the endpoint.
void forget_in_child() {
  current.reset();
  current_mutex.unlock();
}

const int fork_handlers =
    pthread_atfork([] { current_mutex.lock(); }, [] { current_mutex.unlock(); }, forget_in_child);

}  // namespace

std::shared_ptr<Endpoint> Endpoint::of_process() {
  const std::lock_guard lock(current_mutex);
  std::shared_ptr<Endpoint> endpoint = current.lock();
  if (!endpoint) endpoint = std::make_shared<Endpoint>();
  current = endpoint;
  return endpoint;
}

std::shared_ptr<Listener> Endpoint::listen(const Address& host, Service::Port port,
                                           Listener::Client& client) {
  std::weak_ptr<Listener>& shared = listeners_[host.describe()];
  const bool needs_own = host.has_port() && port == Service::Port::kOwn;
  std::shared_ptr<Listener> listener = needs_own ? nullptr : shared.lock();
  if (!listener || !listener->is_open()) listener = std::make_shared<Listener>(io_, host);
  shared = listener;
  listener->add(client);
  return listener;
}

Endpoint::Pause::Pause(Endpoint& endpoint) : endpoint_(endpoint) {
  ++endpoint_.pauses_;
  endpoint_.io_.stop();
  endpoint_.io_mutex_.lock();
}

Endpoint::Pause::~Pause() {
  --endpoint_.pauses_;
  endpoint_.resumed_.notify_one();
  endpoint_.io_mutex_.unlock();
}

void Endpoint::retain_thread() {
  const std::lock_guard lock(thread_mutex_);
  if (thread_users_ == 0) thread_ = std::thread([this] { run(); });
  ++thread_users_;
}

void Endpoint::release_thread() {
  const std::lock_guard lock(thread_mutex_);
  if (--thread_users_ > 0) return;
  {
    const Pause pause(*this);
    should_exit_ = true;
  }
  thread_.join();
}

// A Pause counts itself before it calls `stop`, and the thread reads the count after `restart`. So
// a stop that `restart` has erased is never missed.
void Endpoint::run() {
  pthread_setname_np(pthread_self(), "sw-network");
  const auto work = asio::make_work_guard(io_);
  std::unique_lock lock(io_mutex_);
  while (!std::exchange(should_exit_, false)) {
    io_.restart();
    if (pauses_ > 0) {
      resumed_.wait(lock);
    } else {
      // A handler may run out of memory. Whoever waits for what it dropped has a deadline.
      despite_errors([this] { io_.run(); });
    }
  }
}

}  // namespace shardwise::net
