// Connects a communicator's machines, notices lost peers, and spreads the first failure.
#include "comm/multinode/control_plane.hpp"

namespace shardwise::multinode {
namespace {

// Returns this rank's place in the shared-memory group of its machine.
Membership local_membership(const Membership& whole) {
  const Machines& machines = whole.topology->machines;
  return {.rank = machines.local_rank(whole.rank),
          .size = static_cast<int>(machines.local_peers(whole.rank).size()),
          .job = cat(whole.job, ", machine ", machines.of(whole.rank)),
          .timeout = whole.timeout,
          .check_joining = whole.check_joining};
}

}  // namespace

ControlPlane::ControlPlane(const Membership& membership, size_t box_bytes, size_t link_box_bytes)
    : HealthMonitor(membership.rank, membership.timeout),
      rank_(membership.rank),
      topology_(membership.topology),
      service_(*topology_->service),
      group_(local_membership(membership), machines().local_peers(rank_), this),
      sockets_(std::make_shared<SocketWire>(service_)),
      queue_(topology_->wire ? topology_->wire : sockets_, topology_->contacts, rank_, box_bytes),
      link_queue_(topology_->wire ? topology_->wire : sockets_, topology_->contacts, rank_,
                  link_box_bytes),
      peers_(membership.size) {
  queue_.on_first_use = [this](int peer) { watch(peer); };
  link_queue_.on_first_use = queue_.on_first_use;
  try {
    start_service();
    if (machines().is_leader(rank_)) connect_to_leaders(membership);
    const bool needs_mpi = topology_->wire && topology_->wire->name() == std::string_view("mpi");
    exit_hook_.emplace([this] { leave(); }, needs_mpi);
  } catch (...) {
    service_.close();
    throw;
  }
}

ControlPlane::~ControlPlane() {
  exit_hook_.reset();
  despite_errors([this] { leave(); });
  service_.close();
}

void ControlPlane::start_service() {
  std::vector<net::Address> addresses(peers_.size());
  std::ranges::transform(topology_->contacts, addresses.begin(), &Contact::address);
  service_.start({.addresses = std::move(addresses),
                  .max_body = kMaxMessageBytes + 64,
                  .timeout = timeout(),
                  .on_frame = std::bind_front(&ControlPlane::on_frame, this),
                  .on_lost = std::bind_front(&ControlPlane::on_lost, this),
                  .on_connected = std::bind_front(&ControlPlane::on_connected, this)});
}

// Connects this leader to those of the earlier machines, and waits until that has worked. A wrong
// address would otherwise show only when something else goes wrong.
void ControlPlane::connect_to_leaders(const Membership& membership) {
  const Deadline deadline(timeout());
  const int earlier = machines().of(rank_);
  for (int machine = 0; machine < earlier; ++machine) watch(machines().leader(machine));
  for (int machine = 0; machine < earlier; ++machine) {
    const int leader = machines().leader(machine);
    std::unique_lock lock(mutex_);
    const Peer& peer = peers_[leader];
    while (!peer.has_connected && !peer.exit && !deadline.passed()) {
      changed_.wait_for(lock, Seconds(timeouts::kMessagePoll));
      lock.unlock();
      membership.check_joining();
      lock.lock();
    }
    if (peer.has_connected) continue;
    const std::optional<PeerExit> gone = peer.exit;
    lock.unlock();
    raise(gone ? Status::kPeer : Status::kTimeout,
          cat("rank ", rank_, " cannot connect to rank ", leader, " at ",
              topology_->contacts[leader].address.describe(), ", which ",
              gone ? gone->how : cat("did not answer within ", timeout(), " s"),
              ". If that is not an address that other machines reach, set SHARDWISE_INTERFACE."));
  }
}

void ControlPlane::on_connected(int rank) {
  const std::lock_guard lock(mutex_);
  require(rank < std::ssize(peers_), "its rank is wrong");
  peers_[rank].is_watched = true;
  peers_[rank].has_connected = true;
  changed_.notify_all();
}

// Records that a peer is dead or cut off, unless it has said goodbye.
void ControlPlane::on_lost(int rank, const std::string& reason) {
  const std::lock_guard lock(mutex_);
  if (rank < std::ssize(peers_) && !peers_[rank].exit) peers_[rank].exit = PeerExit{.how = reason};
  changed_.notify_all();
}

// Connects to `rank`, once, so that its death is noticed even if another wire carries the data.
void ControlPlane::watch(int rank) {
  const std::lock_guard lock(mutex_);
  if (!std::exchange(peers_[rank].is_watched, true)) service_.connect(rank);
}

void ControlPlane::finish(const PeerWatch::Describe& what, std::optional<Channel> channel) {
  PeerWatch watch(*this, PeerWatch::Leavers::kFail);
  Deadline next_status(timeouts::kRemoteHealthPoll);
  const auto poll = [&](const std::vector<int>& awaited, double idle) {
    group_.check_in_call();
    watch.check(awaited, what);
    if (next_status.passed()) {
      check_remote_machines(awaited, what);
      next_status = Deadline(timeouts::kRemoteHealthPoll);
    }
    if (idle >= timeout()) raise_timeout(awaited, what());
  };
  queue_.finish(std::ref(poll), channel);
}

void ControlPlane::on_frame(int rank, net::Frame frame) {
  if (frame.type == kData || frame.type == kAck) return sockets_->deliver(rank, std::move(frame));
  net::Unpacker fields(frame.body);
  if (frame.type == kFailure) {
    const auto collective = fields.take<uint64_t>();
    const Status status = fields.status();
    group_.fail_in(collective, status, std::string(fields.text()));
  } else if (frame.type == kGoodbye) {
    const std::lock_guard lock(mutex_);
    peers_[rank].messages = fields.take<uint64_t>();
    peers_[rank].link_messages = fields.take<uint64_t>();
    peers_[rank].exit = PeerExit::left();
    changed_.notify_all();
  } else if (frame.type == kStatusRequest) {
    send_status(rank);
  } else {
    require(frame.type == kStatusReply, "its type is unknown");
    on_status(rank, fields);
  }
}

// A failure in shared memory reaches all ranks of that machine, so telling one of them is enough.
// This tells each other machine's leader, and the ranks there that are connected already.
Error ControlPlane::fail_all(Status status, const std::string& message) {
  Error first = group_.fail_all(status, message);
  if (!message.starts_with(first.what())) return first;
  std::unique_lock lock(mutex_);
  for (int rank = 0; rank < std::ssize(peers_); ++rank) {
    if (peers_[rank].exit || machines().of(rank) == machines().of(rank_)) continue;
    if (peers_[rank].is_watched || machines().is_leader(rank)) send_failure(rank, first);
  }
  lock.unlock();
  service_.flush(timeouts::kFailureFlush);
  return first;
}

// A peer that has said goodbye counts as gone only once all that it sent has been received.
std::optional<PeerExit> ControlPlane::exit_of(int rank) {
  const std::lock_guard lock(mutex_);
  const Peer& peer = peers_[rank];
  if (peer.is_watched) return queue_.done_with(rank) < peer.messages ? std::nullopt : peer.exit;
  const bool is_local = machines().of(rank) == machines().of(rank_);
  return is_local ? group_.exit_of(machines().local_rank(rank)) : std::nullopt;
}

std::optional<PeerExit> ControlPlane::exit_from_link(int rank) {
  const std::lock_guard lock(mutex_);
  const Peer& peer = peers_[rank];
  return link_queue_.done_with(rank) < peer.link_messages ? std::nullopt : peer.exit;
}

// Says goodbye to the connected peers. If the communicator has failed, the failure goes first, so
// that they report it and not this rank's leaving.
void ControlPlane::leave() {
  group_.leave();
  std::optional<Error> failure;
  try {
    check();
  } catch (const Error& error) {
    failure = error;
  }
  const std::lock_guard lock(mutex_);
  for (int rank = 0; rank < std::ssize(peers_); ++rank) {
    if (!peers_[rank].is_watched || peers_[rank].exit) continue;
    if (failure) send_failure(rank, *failure);
    service_.send(rank,
                  net::Frame::of(kGoodbye, queue_.done_with(rank), link_queue_.done_with(rank)));
  }
}

void ControlPlane::send_failure(int rank, const Error& failure) {
  const std::string_view message = failure.what();
  service_.send(rank, net::Frame::of(kFailure, group_.failed_in(), failure.status(), message));
}

}  // namespace shardwise::multinode
