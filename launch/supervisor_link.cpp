#include "launch/supervisor_link.hpp"

#include <utility>

#include "bootstrap/rendezvous.hpp"

namespace shardwise::launch {
namespace {

enum FleetFrame : uint8_t { kArrival = 1, kRelease, kFailure };
constexpr size_t kMaxMessageBytes = 4096;

}  // namespace

SupervisorLink::SupervisorLink(const SpawnRequest& request, std::function<void()> patrol)
    : machine_(request.machine), machines_(request.machines), ranks_(request.workers) {
  if (machines_ == 1) return;
  const net::Endpoint& master = request.master.value();
  const auto rendezvous = bootstrap::meet_at_master(
      {machine_, machines_, "the launchers", request.timeout, nullptr, std::move(patrol)}, master);
  struct Card {
    int workers;
    net::Token token;
    uint64_t place;
  };
  std::vector<Card> cards;
  about("among the launchers, which count as one rank for each machine", [&] {
    cards = rendezvous->share(Card{request.workers, net::Token::random(), net::this_machine()});
    const bool is_spread = std::any_of(
        cards.begin(), cards.end(), [&](const Card& card) { return card.place != cards[0].place; });
    network_ = std::make_unique<net::Network>(is_spread ? rendezvous->compare_routes(master)()
                                                        : net::Address());
    plan_.addresses = rendezvous->share(network_->address());
  });
  ranks_ = 0;
  for (int machine = 0; machine < machines_; ++machine) {
    if (machine == machine_) first_rank_ = ranks_;
    ranks_ += std::clamp(cards[machine].workers, 1, kMaxLocalRanks);
  }
  require(ranks_ <= kMaxRanks, ranks_, " ranks are past the limit of ", kMaxRanks);
  run_name_ = cat(cards[0].token.id());
  plan_.rank = machine_;
  plan_.token = net::Token::of_job(net::pack(cards[0].token));
  plan_.max_body = kMaxMessageBytes + 64;
  plan_.patience = request.timeout;
}

void SupervisorLink::start(std::function<void()> wake) {
  if (!network_) return;
  plan_.received = [this, wake](int machine, const net::Frame& frame) {
    receive(machine, frame);
    wake();
  };
  plan_.lost = [this, wake = std::move(wake)](int machine, const std::string& how) {
    lose(machine, how);
    wake();
  };
  network_->start(plan_);
  for (int other = 0; other < (machine_ == 0 ? machines_ : 1); ++other) network_->connect(other);
}

std::optional<Outcome> SupervisorLink::failure() {
  const std::lock_guard lock(mutex_);
  return failure_;
}

bool SupervisorLink::is_past_barrier() {
  const std::lock_guard lock(mutex_);
  if (!std::exchange(has_arrived_, true)) {
    machine_ == 0 ? arrive(0) : network_->send(0, {kArrival, {}});
  }
  return is_released_;
}

bool SupervisorLink::may_leave() {
  const std::lock_guard lock(mutex_);
  return machine_ != 0 || std::ssize(gone_) == machines_ - 1;
}

void SupervisorLink::report(const Outcome& failure) {
  const std::lock_guard lock(mutex_);
  spread({failure.status, failure.exit_status, failure.message, {}});
}

bool SupervisorLink::is_failure_known() {
  const std::lock_guard lock(mutex_);
  return std::ssize(stopped_) >= (machine_ == 0 ? machines_ - 1 : 1);
}

void SupervisorLink::receive(int machine, const net::Frame& frame) {
  const std::lock_guard lock(mutex_);
  require(machine < machines_, "its machine is unknown");
  if (frame.type == kArrival) return arrive(machine);
  if (frame.type == kRelease) return static_cast<void>(is_released_ = true);
  require(frame.type == kFailure, "its type is unknown");
  stopped_.insert(machine);
  net::Unpacker in(frame.body);
  spread({in.status(), in.take<int>(), std::string(in.text()), {}});
}

void SupervisorLink::lose(int machine, const std::string& how) {
  const std::lock_guard lock(mutex_);
  if (machine >= machines_) return;
  gone_.insert(machine);
  stopped_.insert(machine);
  if (!is_released_)
    spread({Status::kPeer, 1, cat("the launcher of machine ", machine, " ", how), {}});
}

void SupervisorLink::spread(const Outcome& failure) {
  if (failure_) return;
  failure_ = failure;
  const std::string body =
      net::pack(failure.status, failure.exit_status, failure.message.substr(0, kMaxMessageBytes));
  for (int other = 0; other < (machine_ == 0 ? machines_ : 1); ++other) {
    if (other != machine_) network_->send(other, {kFailure, body});
  }
}

void SupervisorLink::arrive(int machine) {
  arrived_.insert(machine);
  is_released_ = std::ssize(arrived_) == machines_;
  for (int other = 1; is_released_ && other < machines_; ++other) {
    network_->send(other, {kRelease, {}});
  }
}

}  // namespace shardwise::launch
