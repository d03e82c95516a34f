// How a rank that waits finds out who holds the job up. Any rank can answer for its whole machine,
// from the board, and does so on its network's thread.
#include "comm/multinode/control.hpp"

namespace shardwise::multinode {
namespace {

constexpr double kAnswerSeconds = 1;

enum class State : uint8_t { kHere, kLeft, kDead };

}  // namespace

// The state is read first, so that the count of a rank that is gone is its last.
void Control::answer(int rank) {
  net::Frame frame{kAnswer, {}};
  for (int local = 0; local < group_.size(); ++local) {
    const std::optional<PeerExit> gone = group_.absence(local);
    frame.body += net::pack(!gone ? State::kHere : gone->is_orderly ? State::kLeft : State::kDead);
    frame.body += net::pack(group_.seat(local).history.collectives());
  }
  network_.send(rank, std::move(frame));
}

void Control::hear_answer(int rank, net::Unpacker fields) {
  const std::lock_guard lock(mutex_);
  for (const int member : machines().beside(rank)) {
    const auto state = fields.take<State>();
    Peer& peer = peers_[member];
    peer.collectives = fields.take<uint64_t>();
    if (state != State::kHere)
      peer.absence_at_home = state == State::kLeft ? PeerExit::left() : PeerExit{};
  }
  peers_[rank].has_spoken = true;
  changed_.notify_all();
}

// A rank's death is otherwise noticed only once another on its machine comes to wait for it.
void Control::look_behind(const std::vector<int>& awaited, const PeerWatch::Describe& what) {
  const uint64_t own = group_.seat(group_.rank()).history.collectives();
  std::unique_lock lock(mutex_);
  for (const int rank : awaited) {
    if (machines().beside(rank).size() == 1) continue;
    for (const int member : machines().beside(rank)) {
      const Peer peer = peers_[member];
      if (!peer.absence_at_home || peer.collectives.value_or(own) >= own) continue;
      lock.unlock();
      raise_absent(member, *peer.absence_at_home, what());
    }
    network_.send(rank, {kQuestion, {}});
  }
}

void Control::ask(std::unique_lock<std::mutex>& lock,
                  const std::function<bool(int rank)>& is_asked) {
  const auto is_silent = [&](int rank) {
    return !peers_[rank].has_spoken && !peers_[rank].absence;
  };
  std::vector<int> asked = all_ranks(machines().ranks());
  std::erase_if(asked, [&](int rank) { return !is_silent(rank) || !is_asked(rank); });
  for (const int rank : asked) network_.send(rank, {kQuestion, {}});
  changed_.wait_until(lock, Deadline(kAnswerSeconds).end(),
                      [&] { return std::none_of(asked.begin(), asked.end(), is_silent); });
}

// The leaders are asked first. Then those are asked who are behind or unaccounted for, or else all,
// since one may have stopped in the middle of the call.
HealthMonitor::Stragglers Control::find_stragglers(const std::vector<int>& suspects) {
  const std::lock_guard only_one(inquiry_mutex_);
  std::unique_lock lock(mutex_);
  for (Peer& peer : peers_) {
    peer.collectives.reset();
    peer.has_spoken = false;
  }
  ask(lock, [&](int rank) { return rank == rank_ || machines().local_rank(rank) == 0; });

  const uint64_t own = group_.seat(group_.rank()).history.collectives();
  const auto is_behind = [&](int rank) {
    const Peer& peer = peers_[rank];
    return peer.collectives ? *peer.collectives < own : !peer.absence || !peer.absence->is_orderly;
  };
  std::vector<int> doubted = all_ranks(machines().ranks());
  if (std::ranges::any_of(doubted, is_behind)) std::erase_if(doubted, std::not_fn(is_behind));
  ask(lock, [&](int rank) { return std::ranges::binary_search(doubted, rank); });

  Stragglers found;
  for (const int rank : doubted) {
    const Peer& peer = peers_[rank];
    const bool is_gone =
        peer.absence && (peer.absence->is_orderly || peer.absence->how == net::kClosed);
    const bool is_silent = !peer.has_spoken && !is_gone;
    if (is_silent) found.silent.push_back(rank);
    if (is_silent || is_behind(rank)) found.late.push_back(rank);
  }
  if (found.late.empty()) found.late = suspects;
  return found;
}

}  // namespace shardwise::multinode
