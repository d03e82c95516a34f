// The watchdog's comparisons, which the caller's thread queues, and its polling thread.
#include "comm/watchdog.hpp"

#include <atomic>

#include "core/environment.hpp"

namespace shardwise {
namespace {

// A host that gets so many calls ahead of the comparisons waits for them.
constexpr uint64_t kMaxBacklog = 1 << 16;

}  // namespace

Watchdog::Watchdog(const Membership& membership, HostTransport& host, Transport& watched,
                   Device& device)
    : rank_(membership.rank),
      all_ranks_(all_ranks(membership.size)),
      host_(host),
      watched_(watched),
      device_(device),
      checks_first_(env_integer("SHARDWISE_CHECK_CALLS", 0, 1).value_or(0) == 1),
      position_(device.allocate_pinned(sizeof(GraphPosition))),
      launch_watch_(host.health(), PeerWatch::Leavers::kHaveDoneTheirPart),
      graph_watch_(host.health(), PeerWatch::Leavers::kHaveDoneTheirPart),
      thread_([this] { run_thread(); }) {}

void Watchdog::stop() {
  {
    const std::lock_guard lock(mutex_);
    is_stopping_ = true;
  }
  stopped_.notify_one();
  if (thread_.joinable()) thread_.join();
}

// Returns the stream for the next comparison. A null stream runs it at once.
Stream Watchdog::comparison_stream() {
  ++compared_;
  if (compared_ % kMaxBacklog == 0) finish_comparisons();
  return {checks_first_ ? nullptr : &comparisons_};
}

void Watchdog::compare(const std::string& call) { host_.agree(call, comparison_stream()); }

void Watchdog::compare(Exchange exchange) {
  exchange.is_dry = true;
  host_.exchange(exchange, comparison_stream());
}

void Watchdog::finish_comparisons() {
  try {
    wait_for_own_thread([this](double seconds) { return comparisons_.wait(seconds); });
  } catch (const Error&) {
    watched_.check();
    throw;
  }
}

void Watchdog::write_position(uint32_t call, Stream stream) {
  being_captured_ = call;
  const GraphPosition position{.call = call, .has_moved = 1};
  device_.upload(position_.data(), std::as_bytes(std::span(&position, 1)), stream);
}

void Watchdog::watch(Call call, Stream stream, const std::function<void()>& launch) {
  if (device_.capture_of(stream) != 0) {
    const uint32_t outer = being_captured_;
    std::unique_lock lock(mutex_);
    captured_.push_back({cat(call.name, " of a graph"), std::move(call.peers)});
    lock.unlock();
    write_position(captured_.size(), stream);
    launch();
    return write_position(outer, stream);
  }
  {
    const HealthMonitor::Launch named(host_.health(), call.name);
    launch();
  }
  try {
    const std::lock_guard lock(mutex_);
    if (spare_events_.empty()) spare_events_.push_back(device_.make_event());
    spare_events_.back()->record(stream);
    launches_.push_back({std::move(call), std::move(spare_events_.back()), {}});
    spare_events_.pop_back();
  } catch (const std::bad_alloc&) {  // Too late to say that the call did nothing.
    host_.health().raise(Status::kSystem, cat("rank ", rank_, " has run out of memory"));
  }
}

void Watchdog::run_thread() {
  try {
    std::unique_lock lock(mutex_);
    while (!stopped_.wait_for(lock, Seconds(timeouts::kWatchdogPoll),
                              [this] { return is_stopping_; })) {
      lock.unlock();
      check_launches();
      check_graphs();
      lock.lock();
    }
  } catch (const std::exception&) {
    host_.health().fail_all_with_current_exception();
    despite_errors([this] { watched_.abort(); });
  }
}

// Throws if a peer of an unfinished call is gone, or if the call has waited too long.
void Watchdog::check_call(const Call& call, double waited, PeerWatch& watch) {
  watch.check(call.peers.empty() ? all_ranks_ : call.peers, [&] { return call.name; });
  HealthMonitor& health = host_.health();
  if (waited > health.timeout() + timeouts::kWatchdogExtra) health.raise_timeout({}, call.name);
}

void Watchdog::check_graphs() {
  GraphPosition& position = *position_.data<GraphPosition>();
  const uint32_t number = std::atomic_ref(position.call).load();
  const bool has_moved = std::atomic_ref(position.has_moved).exchange(0) != 0;
  if (has_moved || number == 0) since_graph_moved_ = {};
  std::unique_lock lock(mutex_);
  if (number == 0 || number > captured_.size()) return;
  if (since_graph_moved_.seconds() < timeouts::kWatchdogMinAge) return;
  const Call& call = captured_[number - 1];
  lock.unlock();
  check_call(call, since_graph_moved_.seconds(), graph_watch_);
}

// Retires the launches that have ended, and checks the oldest one that has not. Its wait counts
// from the end of the one before it, so a long queue is not taken for a hang.
void Watchdog::check_launches() {
  watched_.check();
  std::unique_lock lock(mutex_);
  while (!launches_.empty() && launches_.front().age.seconds() > timeouts::kWatchdogMinAge) {
    Launch& oldest = launches_.front();  // Only this thread removes one.
    lock.unlock();
    if (!oldest.end->wait(0)) {
      return check_call(oldest.call, std::min(oldest.age.seconds(), since_progress_.seconds()),
                        launch_watch_);
    }
    since_progress_ = {};
    lock.lock();
    spare_events_.push_back(std::move(oldest.end));
    launches_.pop_front();
  }
}

}  // namespace shardwise
