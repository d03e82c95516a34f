#include "comm/watchdog.hpp"

#include <atomic>

#include "core/environment.hpp"

namespace shardwise {
namespace {

constexpr std::chrono::milliseconds kTick(25);
// Younger launches are left alone, so that a healthy job is seldom asked about.
constexpr double kYoungSeconds = 0.1;
// A host that gets so many calls ahead of the comparisons waits for them.
constexpr uint64_t kMaxBacklog = 1 << 16;

}  // namespace

Watchdog::Watchdog(const Membership& membership, HostTransport& host, Transport& watched,
                   Device& device)
    : rank_(membership.rank),
      everyone_(all_ranks(membership.size)),
      host_(host),
      watched_(watched),
      device_(device),
      checks_first_(env_integer("SHARDWISE_CHECK_CALLS", 0, 1).value_or(0) == 1),
      position_(device.allocate_pinned(sizeof(Position))),
      vigil_(host.health(), PeerWatch::Leavers::kHaveDoneTheirPart),
      graph_vigil_(host.health(), PeerWatch::Leavers::kHaveDoneTheirPart),
      thread_([this] { serve(); }) {}

void Watchdog::stop() {
  {
    const std::lock_guard lock(mutex_);
    is_stopping_ = true;
  }
  stopped_.notify_one();
  if (thread_.joinable()) thread_.join();
}

Stream Watchdog::comparing() {
  if (++compared_ % kMaxBacklog == 0) finish_comparisons();
  return {checks_first_ ? nullptr : &comparisons_};
}

void Watchdog::compare(const std::string& call) { host_.agree(call, comparing()); }

void Watchdog::compare(Exchange exchange) {
  exchange.is_dry = true;
  host_.exchange(exchange, comparing());
}

void Watchdog::finish_comparisons() {
  try {
    wait_for_own_thread([this](double seconds) { return comparisons_.wait(seconds); });
  } catch (const Error&) {
    watched_.check();
    throw;
  }
}

void Watchdog::mark(uint32_t call, Stream stream) {
  const Position position{being_captured_ = call, 1};
  device_.upload(position_.data(), std::as_bytes(std::span(&position, 1)), stream);
}

void Watchdog::watch(Call call, Stream stream, const std::function<void()>& launch) {
  if (device_.capture_of(stream) != 0) {
    const uint32_t outer = being_captured_;
    std::unique_lock lock(mutex_);
    captured_.push_back({cat(call.name, " of a graph"), std::move(call.peers)});
    lock.unlock();
    mark(captured_.size(), stream);
    launch();
    return mark(outer, stream);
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

void Watchdog::serve() {
  try {
    std::unique_lock lock(mutex_);
    while (!stopped_.wait_for(lock, kTick, [this] { return is_stopping_; })) {
      lock.unlock();
      patrol();
      patrol_graphs();
      lock.lock();
    }
  } catch (const std::exception&) {
    despite_errors([this] {
      const Error error = as_error(std::current_exception());
      host_.health().fail_all(Status::kSystem, cat("on rank ", rank_, ", ", error.what()));
    });
    despite_errors([this] { watched_.abort(); });
  }
}

void Watchdog::mind(const Call& call, double waited, PeerWatch& watch) {
  watch.patrol(call.peers.empty() ? everyone_ : call.peers, [&] { return call.name; });
  // A peer whose host is late is named by the comparison, which gets a moment's head start.
  if (waited > host_.health().timeout() + 1) host_.health().raise_timeout({}, call.name);
}

void Watchdog::patrol_graphs() {
  Position& position = *position_.data<Position>();
  const uint32_t number = std::atomic_ref(position.call).load();
  if (std::atomic_ref(position.has_moved).exchange(0) != 0 || number == 0) since_graph_moved_ = {};
  std::unique_lock lock(mutex_);
  if (since_graph_moved_.seconds() < kYoungSeconds || number == 0 || number > captured_.size())
    return;
  const Call& call = captured_[number - 1];
  lock.unlock();
  mind(call, since_graph_moved_.seconds(), graph_vigil_);
}

void Watchdog::patrol() {
  watched_.check();
  std::unique_lock lock(mutex_);
  while (!launches_.empty() && launches_.front().age.seconds() > kYoungSeconds) {
    Launch& oldest = launches_.front();  // Only this thread removes one.
    lock.unlock();
    if (!oldest.end->wait(0)) {
      return mind(oldest.call, std::min(oldest.age.seconds(), since_progress_.seconds()), vigil_);
    }
    since_progress_ = {};
    lock.lock();
    spare_events_.push_back(std::move(oldest.end));
    launches_.pop_front();
  }
}

}  // namespace shardwise
