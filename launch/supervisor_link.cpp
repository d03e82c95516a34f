#include "launch/supervisor_link.hpp"

#include <unistd.h>

#include <csignal>

#include "core/timeouts.hpp"

namespace shardwise::launch {
namespace {

// A heartbeat has its sender's incarnation, and a status follows that in kStatus.
enum LinkFrame : uint8_t { kHeartbeat = 1, kStatus };
constexpr size_t kMaxStatusBytes = size_t{4} << 20;

}  // namespace

void wake_supervisor() { kill(getpid(), SIGCHLD); }

SupervisorLink::SupervisorLink(const SpawnRequest& request, JobMembership& membership)
    : request_(request),
      membership_(membership),
      service_(membership.service.value()),
      silence_limit_(silence_limit({})) {
  std::vector<net::Address> lower;
  for (const Contact& contact : membership.contacts) {
    if (std::ssize(remotes_) < request.machine) lower.push_back(contact.address);
    Remote& remote = remotes_.emplace_back();
    remote.peer.member = contact.member;
    if (contact.is_heard == 0) remote.note_unheard(contact.member);
  }
  if (request.machines == 1) return;
  if (membership.presence) {
    membership.presence->start({.addresses = lower,
                                .timeout = silence_limit_,
                                .follows_latest = true,
                                .on_frame = [](int /*machine*/, const net::Frame& /*frame*/) {},
                                .on_lost = [](int /*machine*/, const std::string& /*reason*/) {},
                                .on_closed = std::bind_front(&SupervisorLink::on_closed, this)});
  }
  service_.start({.addresses = std::move(lower),
                  .max_body = kMaxStatusBytes,
                  .timeout = silence_limit_,
                  .follows_latest = true,
                  .on_frame = std::bind_front(&SupervisorLink::on_frame, this),
                  .on_lost = std::bind_front(&SupervisorLink::on_lost, this),
                  .on_connected = std::bind_front(&SupervisorLink::on_connected, this)});
  heartbeats_ = std::thread([this] { send_heartbeats(); });
}

SupervisorLink::~SupervisorLink() {
  std::unique_lock lock(mutex_);
  is_closing_ = true;
  lock.unlock();
  closing_.notify_one();
  if (heartbeats_.joinable()) heartbeats_.join();
  despite_errors([this] { service_.close(); });
  membership_.presence.reset();
}

double SupervisorLink::silence_limit(const MachineStatus& own) const {
  if (request_.max_restarts == 0 && own.ending.cause == Ending::kNone) {
    return request_.timeout + timeouts::kSocketExtra;
  }
  return std::clamp(request_.timeout, timeouts::kLauncherSilenceShortest,
                    timeouts::kLauncherSilenceLongest);
}

View SupervisorLink::exchange(MachineStatus& own) {
  std::optional<RejoinChannel>& channel = membership_.channel;
  const std::optional<Invitation> invitation = channel ? channel->take() : std::nullopt;
  std::unique_lock lock(mutex_);
  if (invitation) learn(invitation->contacts);
  silence_limit_ = silence_limit(own);
  View view;
  for (const Remote& remote : remotes_) {
    membership_.contacts[view.size()].is_heard = remote.peer.is_heard() ? 1 : 0;
    view.push_back(remote.peer);
  }
  own.contacts = membership_.contacts;
  view[request_.machine].status = std::make_shared<MachineStatus>(own);
  if (std::string bytes = own.pack(); bytes != sent_) {
    sent_ = std::move(bytes);
    for (int machine = 0; machine < request_.machines; ++machine) {
      if (!remotes_[machine].is_connected) continue;
      service_.send(machine, net::Frame::of(kStatus, own.member.incarnation, sent_));
    }
  }
  lock.unlock();
  if (channel) channel->offer(membership_.key, own.contacts);
  if (channel && !view[0].is_heard()) channel->call();
  return view;
}

void SupervisorLink::while_paused(const std::function<void()>& work) {
  service_.while_paused([&] {
    const std::lock_guard lock(mutex_);
    work();
  });
}

// This has its own thread, so that a supervisor that waits for a name server is not lost.
void SupervisorLink::send_heartbeats() {
  std::unique_lock lock(mutex_);
  const int incarnation = remotes_[request_.machine].peer.member.incarnation;
  while (!is_closing_) {
    for (int machine = 0; machine < request_.machines; ++machine) {
      Remote& remote = remotes_[machine];
      if (machine == request_.machine || remote.peer.has_ended) continue;
      service_.send(machine, net::Frame::of(kHeartbeat, incarnation));
      if (membership_.presence) membership_.presence->connect(machine);
      remote.silence += timeouts::kLauncherHeartbeat;
      if (!remote.peer.is_heard() || remote.silence <= silence_limit_) continue;
      remote.peer.loss = cat("has not answered for ", silence_limit_, " s");
      wake_supervisor();
    }
    closing_.wait_for(lock, Seconds(timeouts::kLauncherHeartbeat));
  }
}

void SupervisorLink::on_frame(int machine, const net::Frame& frame) {
  const std::lock_guard lock(mutex_);
  require(machine < request_.machines && machine != request_.machine, "its machine is unknown");
  Remote& remote = remotes_[machine];
  net::Unpacker in(frame.body);
  const int incarnation = in.take<int>();
  if (incarnation < remote.peer.member.incarnation) return;
  if (frame.type == kStatus) {
    auto status = MachineStatus::unpack(in.text(), request_.machines);
    learn(status.contacts);
    require(status.member == remote.peer.member, "it is from another launcher");
    remote.peer.status = std::make_shared<MachineStatus>(std::move(status));
  }
  if (incarnation != remote.peer.member.incarnation) return;
  if (frame.type == kStatus || !remote.peer.is_heard()) wake_supervisor();
  if (!remote.peer.has_ended) remote.peer.loss.clear();
  remote.silence = 0;
}

void SupervisorLink::on_connected(int machine) {
  const std::lock_guard lock(mutex_);
  require(machine < request_.machines, "its machine is unknown");
  remotes_[machine].is_connected = true;
  if (sent_.empty()) return;
  const int incarnation = remotes_[request_.machine].peer.member.incarnation;
  service_.send(machine, net::Frame::of(kStatus, incarnation, sent_));
}

// A supervisor closes its connections only as it ends. If it was heard until then, its last status
// tells all that it has taken part in.
void SupervisorLink::on_closed(int machine) {
  const std::lock_guard lock(mutex_);
  if (machine >= request_.machines) return;
  if (remotes_[machine].silence > silence_limit_) return;
  Peer& peer = remotes_[machine].peer;
  peer.has_ended = true;
  peer.loss = net::kClosed;
  wake_supervisor();
}

void SupervisorLink::on_lost(int machine, const std::string& reason) {
  const std::lock_guard lock(mutex_);
  if (machine >= request_.machines) return;
  remotes_[machine].is_connected = false;
  Peer& peer = remotes_[machine].peer;
  if (!peer.is_heard()) return;
  peer.loss = reason.empty() ? net::kClosed : reason;
  wake_supervisor();
}

// Takes note of the launchers that have replaced others.
void SupervisorLink::learn(const std::vector<Contact>& contacts) {
  for (int machine = 0; machine < request_.machines; ++machine) {
    const Contact& told = contacts[machine];
    Contact& known = membership_.contacts[machine];
    if (machine == request_.machine || told.member.incarnation <= known.member.incarnation)
      continue;
    known = told;
    remotes_[machine].note_unheard(told.member);
    if (machine > request_.machine) continue;
    service_.redirect(machine, told.address);
    if (membership_.presence) membership_.presence->redirect(machine, told.address);
  }
}

}  // namespace shardwise::launch
