#include "comm/multinode/control.hpp"

namespace shardwise::multinode {
namespace {

// How long a failing rank waits for its notice to go out.
constexpr double kNoticeSeconds = 0.25;
// How often a waiting rank asks after those that its peers may be waiting for.
constexpr double kLookSeconds = 0.25;

Membership on_this_machine(const Membership& whole) {
  const Machines& machines = whole.topology->machines;
  return {machines.local_rank(whole.rank),
          static_cast<int>(machines.beside(whole.rank).size()),
          cat(whole.job, ", machine ", machines.of(whole.rank)),
          whole.timeout,
          nullptr,
          whole.patrol};
}

std::vector<Contact> contacts_on_wire(const Topology& topology) {
  std::vector<Contact> contacts = topology.contacts;
  for (int rank = 0; !topology.door.wire && rank < std::ssize(contacts); ++rank) {
    contacts[rank].peer = rank;
  }
  return contacts;
}

}  // namespace

Control::Control(const Membership& membership, size_t message_bytes)
    : HealthMonitor(membership.rank, membership.timeout),
      rank_(membership.rank),
      topology_(membership.topology),
      network_(*topology_->door.network),
      group_(on_this_machine(membership), machines().beside(rank_), this),
      sockets_(std::make_shared<SocketWire>(network_)),
      queue_(topology_->door.wire ? topology_->door.wire : sockets_, contacts_on_wire(*topology_),
             rank_, message_bytes),
      peers_(membership.size) {
  queue_.on_first_use = [this](int peer) { watch(peer); };
  try {
    start(membership, message_bytes);
    if (machines().local_rank(rank_) == 0) meet_leaders(membership);
    const bool needs_mpi =
        topology_->door.wire && topology_->door.wire->name() == std::string_view("mpi");
    exit_hook_.emplace([this] { leave(); }, needs_mpi);
  } catch (...) {
    network_.close();
    throw;
  }
}

Control::~Control() {
  exit_hook_.reset();
  despite_errors([this] { leave(); });
  network_.close();
}

void Control::start(const Membership& membership, size_t message_bytes) {
  net::Network::Plan plan{rank_, {}, topology_->token, message_bytes + 64, membership.timeout,
                          {},    {}};
  for (const Contact& contact : topology_->contacts) plan.addresses.push_back(contact.address);
  plan.received = [this](int rank, net::Frame frame) { receive(rank, std::move(frame)); };
  plan.connected = [this](int rank) {
    require(rank < std::ssize(peers_), "its rank is wrong");
    update(rank, [](Peer& peer) { peer.is_watched = peer.has_answered_the_door = true; });
  };
  plan.lost = [this](int rank, const std::string& how) {
    if (rank >= std::ssize(peers_)) return;
    update(rank, [&](Peer& peer) { peer.absence = peer.absence.value_or(PeerExit{false, how}); });
  };
  network_.start(std::move(plan));
}

// A wrong address would otherwise show only when something else goes wrong.
void Control::meet_leaders(const Membership& membership) {
  const Deadline deadline(timeout());
  for (int machine = 0; machine < machines().of(rank_); ++machine)
    watch(machines().leader(machine));
  for (int machine = 0; machine < machines().of(rank_); ++machine) {
    const int leader = machines().leader(machine);
    std::unique_lock lock(mutex_);
    const Peer& peer = peers_[leader];
    while (!peer.has_answered_the_door && !peer.absence && !deadline.passed()) {
      changed_.wait_for(lock, std::chrono::milliseconds(20));
      lock.unlock();
      membership.patrol();
      lock.lock();
    }
    if (peer.has_answered_the_door) continue;
    const std::optional<PeerExit> gone = peer.absence;
    lock.unlock();
    raise(gone ? Status::kPeer : Status::kTimeout,
          cat("rank ", rank_, " cannot connect to rank ", leader, " at ",
              topology_->contacts[leader].address.describe(), ", which ",
              gone ? gone->how : cat("did not answer within ", timeout(), " s"),
              ". If that is not an address that other machines reach, set SHARDWISE_INTERFACE."));
  }
}

void Control::update(int rank, const std::function<void(Peer&)>& change) {
  const std::lock_guard lock(mutex_);
  change(peers_[rank]);
  changed_.notify_all();
}

void Control::watch(int rank) {
  update(rank, [&](Peer& peer) {
    if (!std::exchange(peer.is_watched, true)) network_.connect(rank);
  });
}

void Control::finish(const PeerWatch::Describe& what) {
  PeerWatch watch(*this, PeerWatch::Leavers::kFail);
  Deadline next_look(kLookSeconds);
  queue_.finish([&](const std::vector<int>& awaited, double idle) {
    group_.check_in_call();
    watch.patrol(awaited, what);
    if (next_look.passed()) {
      look_behind(awaited, what);
      next_look = Deadline(kLookSeconds);
    }
    if (idle >= timeout()) raise_timeout(awaited, what());
  });
}

void Control::receive(int rank, net::Frame frame) {
  if (frame.type == kData || frame.type == kReceipt) {
    return sockets_->deliver(rank, std::move(frame));
  }
  net::Unpacker fields(frame.body);
  if (frame.type == kFailure) {
    const auto collective = fields.take<uint64_t>();
    const Status status = fields.status();
    group_.fail_in(collective, status, std::string(fields.text()));
  } else if (frame.type == kGoodbye) {
    update(rank, [&](Peer& peer) {
      peer.messages = fields.take<uint64_t>();
      peer.absence = PeerExit::left();
    });
  } else if (frame.type == kQuestion) {
    answer(rank);
  } else {
    require(frame.type == kAnswer, "its type is unknown");
    hear_answer(rank, fields);
  }
}

// A machine's board fails all its ranks, so one of them is enough to tell.
Error Control::fail_all(Status status, const std::string& message) {
  Error first = group_.fail_all(status, message);
  if (!message.starts_with(first.what())) return first;
  std::unique_lock lock(mutex_);
  for (int rank = 0; rank < std::ssize(peers_); ++rank) {
    const bool is_ear = peers_[rank].is_watched || machines().local_rank(rank) == 0;
    if (!is_ear || peers_[rank].absence || machines().of(rank) == machines().of(rank_)) continue;
    network_.send(rank, notice_of(first));
  }
  lock.unlock();
  network_.flush(kNoticeSeconds);
  return first;
}

std::optional<PeerExit> Control::absence(int rank) {
  const std::lock_guard lock(mutex_);
  const Peer& peer = peers_[rank];
  if (peer.is_watched) return queue_.done_with(rank) < peer.messages ? std::nullopt : peer.absence;
  const bool is_local = machines().of(rank) == machines().of(rank_);
  return is_local ? group_.absence(machines().local_rank(rank)) : std::nullopt;
}

// Whoever sees us leave after a failure should blame that failure, so it goes first.
void Control::leave() {
  group_.leave();
  std::optional<Error> failure;
  try {
    check();
  } catch (const Error& error) {
    failure = error;
  }
  const std::lock_guard lock(mutex_);
  for (int rank = 0; rank < std::ssize(peers_); ++rank) {
    if (!peers_[rank].is_watched || peers_[rank].absence) continue;
    if (failure) network_.send(rank, notice_of(*failure));
    network_.send(rank, {kGoodbye, net::pack(queue_.done_with(rank))});
  }
}

net::Frame Control::notice_of(const Error& failure) const {
  return {kFailure,
          net::pack(group_.failed_in(), failure.status(), std::string_view(failure.what()))};
}

}  // namespace shardwise::multinode
