// The rendezvous of the supervisors, and the frames between them.
#include "launch/supervisor_link.hpp"

#include <unistd.h>

#include <csignal>

#include "bootstrap/rendezvous.hpp"

namespace shardwise::launch {
namespace {

enum LinkFrame : uint8_t { kArrival = 1, kRelease, kFailure };
constexpr size_t kMaxMessageBytes = 4096;

}  // namespace

SupervisorLink::SupervisorLink(const SpawnRequest& request, std::function<void()> check_joining)
    : machine_(request.machine), machines_(request.machines), ranks_(request.workers) {
  if (machines_ == 1) return;
  const net::HostPort& master = request.master.value();
  const auto rendezvous = bootstrap::master_rendezvous({.rank = machine_,
                                                        .size = machines_,
                                                        .job = "the launchers",
                                                        .timeout = request.timeout,
                                                        .check_joining = std::move(check_joining)},
                                                       master);
  std::vector<int> workers;
  about("among the launchers, which count as one rank for each machine", [&] {
    workers = rendezvous->share(request.workers);
    const net::Token random = rendezvous->share(net::Token::random())[0];
    run_name_ = cat(random.id());
    net::Address host;
    if (net::needs_ip(rendezvous->share(net::this_machine()))) {
      host = rendezvous->compare_routes(master)();
    }
    service_.emplace(net::Token::of_job(net::pack(random)), machine_, host);
    options_.addresses = rendezvous->share(service_->address());
  });
  ranks_ = 0;
  for (int machine = 0; machine < machines_; ++machine) {
    if (machine == machine_) first_rank_ = ranks_;
    if ((machine == 0) != (machine_ == 0)) peers_.push_back(machine);
    ranks_ += std::clamp(workers[machine], 1, kMaxLocalRanks);
  }
  require(ranks_ <= kMaxRanks, ranks_, " ranks are past the limit of ", kMaxRanks);
  options_.max_body = kMaxMessageBytes + 64;
  options_.timeout = request.timeout;
}

void SupervisorLink::start() {
  if (!service_) return;
  options_.on_frame = std::bind_front(&SupervisorLink::on_frame, this);
  options_.on_lost = std::bind_front(&SupervisorLink::on_lost, this);
  service_->start(options_);
  for (const int peer : peers_) service_->connect(peer);
}

std::optional<Outcome> SupervisorLink::failure() {
  const std::lock_guard lock(mutex_);
  return failure_;
}

bool SupervisorLink::is_past_barrier() {
  const std::lock_guard lock(mutex_);
  if (std::exchange(has_arrived_, true)) return is_released_;
  if (machine_ == 0) {
    arrive(0);
  } else {
    service_->send(0, net::Frame::of(kArrival));
  }
  return is_released_;
}

bool SupervisorLink::may_leave() {
  const std::lock_guard lock(mutex_);
  return machine_ != 0 || gone_.size() == peers_.size();
}

void SupervisorLink::report(const Outcome& failure) {
  const std::lock_guard lock(mutex_);
  spread(
      {.status = failure.status, .exit_status = failure.exit_status, .message = failure.message});
}

bool SupervisorLink::is_failure_known() {
  const std::lock_guard lock(mutex_);
  return stopped_.size() >= peers_.size();
}

void SupervisorLink::on_frame(int machine, const net::Frame& frame) {
  const std::lock_guard lock(mutex_);
  require(machine < machines_, "its machine is unknown");
  if (frame.type == kArrival) {
    arrive(machine);
  } else if (frame.type == kRelease) {
    is_released_ = true;
  } else {
    require(frame.type == kFailure, "its type is unknown");
    stopped_.insert(machine);
    net::Unpacker in(frame.body);
    spread(
        {.status = in.status(), .exit_status = in.take<int>(), .message = std::string(in.text())});
  }
  kill(getpid(), SIGCHLD);
}

void SupervisorLink::on_lost(int machine, const std::string& reason) {
  const std::lock_guard lock(mutex_);
  if (machine >= machines_) return;
  gone_.insert(machine);
  stopped_.insert(machine);
  if (!is_released_) spread(Outcome::launcher_lost(machine, reason));
  kill(getpid(), SIGCHLD);
}

// Records the first failure, and sends it to the peers.
void SupervisorLink::spread(const Outcome& failure) {
  if (failure_) return;
  failure_ = failure;
  const std::string message = failure.message.substr(0, kMaxMessageBytes);
  const auto frame = net::Frame::of(kFailure, failure.status, failure.exit_status, message);
  for (const int peer : peers_) service_->send(peer, frame);
}

// Counts a machine at the end barrier, on machine 0, and releases all when it is the last.
void SupervisorLink::arrive(int machine) {
  arrived_.insert(machine);
  is_released_ = std::ssize(arrived_) == machines_;
  if (!is_released_) return;
  for (const int peer : peers_) service_->send(peer, net::Frame::of(kRelease));
}

}  // namespace shardwise::launch
