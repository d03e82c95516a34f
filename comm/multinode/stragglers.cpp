// How a waiting rank finds out who holds the job up on another machine.
//
// A machine's status says, for each of its ranks, whether it is gone, and the collectives and
// passes that it has begun. Any rank can read that from shared memory, and it answers on the
// network thread, so a rank that is busy computing answers too.
#include "comm/multinode/control_plane.hpp"

namespace shardwise::multinode {
namespace {

enum class RankState : uint8_t { kPresent, kLeft, kDead };

}  // namespace

// A rank's state is read before its count, so that the count of one that is gone is its last.
void ControlPlane::send_status(int rank) {
  net::Frame frame = net::Frame::of(kStatusReply);
  for (int local = 0; local < group_.size(); ++local) {
    const std::optional<PeerExit> gone = group_.exit_of(local);
    RankState state = RankState::kPresent;
    if (gone) state = gone->is_orderly ? RankState::kLeft : RankState::kDead;
    const shm::RankSlot& slot = group_.slot(local);
    frame.body += net::pack(state, slot.history.collectives(), slot.passes.copy());
  }
  service_.send(rank, std::move(frame));
}

void ControlPlane::on_status(int rank, net::Unpacker fields) {
  const std::lock_guard lock(mutex_);
  for (const int member : machines().local_peers(rank)) {
    const auto state = fields.take<RankState>();
    peers_[member].collectives = fields.take<uint64_t>();
    peers_[member].passes = fields.take<PassLog::Copy>();
    if (state == RankState::kPresent) continue;
    peers_[member].reported_exit = state == RankState::kLeft ? PeerExit::left() : PeerExit{};
  }
  peers_[rank].has_replied = true;
  changed_.notify_all();
}

// Throws if the last status of an awaited peer's machine shows a rank that went before it reached
// this collective, and asks for a new status. Without this, such a rank would be noticed only once
// another on its machine came to wait for it.
void ControlPlane::check_remote_machines(const std::vector<int>& awaited,
                                         const PeerWatch::Describe& what) {
  const uint64_t own = group_.slot(group_.rank()).history.collectives();
  std::unique_lock lock(mutex_);
  for (const int rank : awaited) {
    if (machines().local_peers(rank).size() == 1) continue;
    for (const int member : machines().local_peers(rank)) {
      const Peer peer = peers_[member];
      if (!peer.reported_exit || peer.collectives.value_or(own) >= own) continue;
      lock.unlock();
      raise_peer_exit(member, *peer.reported_exit, what());
    }
    service_.send(rank, net::Frame::of(kStatusRequest));
  }
}

// Asks those of `ranks` that have neither replied nor gone, and waits a while for their replies.
void ControlPlane::request_status(std::unique_lock<std::mutex>& lock, std::vector<int> ranks) {
  const auto is_known = [&](int rank) { return peers_[rank].has_replied || peers_[rank].exit; };
  std::erase_if(ranks, is_known);
  for (const int rank : ranks) service_.send(rank, net::Frame::of(kStatusRequest));
  changed_.wait_for(lock, Seconds(timeouts::kStragglerAnswer),
                    [&] { return std::ranges::all_of(ranks, is_known); });
}

// Forgets the earlier statuses, and asks every machine's leader for a new one.
void ControlPlane::survey_machines(std::unique_lock<std::mutex>& lock) {
  for (Peer& peer : peers_) {
    peer.collectives.reset();
    peer.has_replied = false;
  }
  std::vector<int> leaders = all_ranks(machines().ranks());
  std::erase_if(leaders, [&](int rank) { return rank != rank_ && !machines().is_leader(rank); });
  request_status(lock, leaders);
}

bool ControlPlane::has_missed_pass(uint64_t position) {
  const std::lock_guard only_one(search_mutex_);
  std::unique_lock lock(mutex_);
  survey_machines(lock);
  const uint64_t own = passes().copy().count;
  return std::ranges::any_of(
      peers_, [&](const Peer& peer) { return peer.passes.has_begun(own, position); });
}

// Finds the late ranks after a timeout, in two rounds of requests. The first goes to the leaders,
// and gives every rank's count of collectives. The second goes to the ranks that are behind or
// unaccounted for, to tell a slow one from one that is stopped or cut off. If none is behind, it
// goes to all, since one may have stopped in the middle of the call.
HealthMonitor::Stragglers ControlPlane::find_stragglers(const std::vector<int>& suspects) {
  const std::lock_guard only_one(search_mutex_);
  std::unique_lock lock(mutex_);
  survey_machines(lock);

  const uint64_t own = group_.slot(group_.rank()).history.collectives();
  const auto is_behind = [&](int rank) {
    const Peer& peer = peers_[rank];
    return peer.collectives ? *peer.collectives < own : !peer.exit || !peer.exit->is_orderly;
  };
  std::vector<int> doubted = all_ranks(machines().ranks());
  if (std::ranges::any_of(doubted, is_behind)) std::erase_if(doubted, std::not_fn(is_behind));
  request_status(lock, doubted);

  Stragglers found;
  for (const int rank : doubted) {
    const Peer& peer = peers_[rank];
    const bool is_gone = peer.exit && (peer.exit->is_orderly || peer.exit->how == net::kClosed);
    const bool is_silent = !peer.has_replied && !is_gone;
    if (is_silent) found.silent.push_back(rank);
    if (is_silent || is_behind(rank)) found.late.push_back(rank);
  }
  if (found.late.empty()) found.late = suspects;
  return found;
}

}  // namespace shardwise::multinode
