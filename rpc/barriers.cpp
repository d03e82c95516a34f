// Barriers and the shutdown of RPC. At a barrier each of N members sends its label to all, which is
// N messages each in one step, so that every member can name who is missing.
#include "core/hash.hpp"
#include "core/interruption.hpp"
#include "rpc/worker.hpp"

namespace shardwise::rpc {
namespace {

// The key of the shutdown's barriers. Those of all other groups are odd.
constexpr uint64_t kShutdownGroup = 0;
// The label of a worker that has ended the shutdown without some who were lost.
constexpr std::string_view kEnded = "ended";

}  // namespace

std::string Worker::name_workers(const std::vector<int>& ranks) const {
  return joined(ranks, ", ", [this](int rank) { return names_[rank]; });
}

// Waits until `is_ready`, and returns false if the deadline passes first. Throws on an interrupt.
bool Worker::await(std::unique_lock<std::mutex>& lock, const Deadline& deadline,
                   const std::function<bool()>& is_ready) {
  const auto wait = [&](double seconds) {
    return changed_.wait_until(lock, Deadline(seconds).end(), is_ready);
  };
  return wait_in_slices(deadline, wait, [&] {
    lock.unlock();
    const bool gives_up = is_interrupted();
    lock.lock();
    if (gives_up) fail(Status::kPeer, names_[rank_], " was interrupted while it waited");
  });
}

// Runs one barrier of the group `key`, and returns the members' labels in order. In the shutdown a
// lost worker has an empty label. In any other barrier it is an error.
std::vector<std::string> Worker::exchange_labels(uint64_t key, const std::vector<int>& members,
                                                 std::string_view label, const std::string& what,
                                                 const Deadline& deadline, double timeout) {
  const HandlerPool::Waiting waiting;
  std::unique_lock lock = lock_if_usable();
  BarrierGroup& group = groups_[key];
  if (group.is_awaited) fail(Status::kOrder, "another thread already waits for these workers");
  const bool is_shutdown = key == kShutdownGroup;
  if (group.open && *group.open != label && !is_shutdown) {
    fail(Status::kOrder, "barrier \"", *group.open,
         "\" of these workers timed out and is still open");
  }
  if (!group.open) group.open = label;
  for (; group.sent < members.size(); ++group.sent) {
    service_->send(members[group.sent], ArrivalMessage{key, *group.open}.frame());
  }

  std::vector<int> missing;
  const auto is_lost = [this](int member) { return lost_.contains(member); };
  group.is_awaited = true;
  Owner awaiting(&group,
                 [](void* awaited) { static_cast<BarrierGroup*>(awaited)->is_awaited = false; });
  await(lock, deadline, [&] {
    missing = members;
    std::erase_if(missing, [&](int member) {
      return !group.labels[member].empty() || (is_shutdown && is_lost(member));
    });
    return missing.empty() || std::ranges::any_of(missing, is_lost);
  });
  awaiting.reset();
  if (const auto gone = std::ranges::find_if(missing, is_lost); gone != missing.end()) {
    fail(Status::kPeer, names_[*gone], " ", lost_[*gone], " before it came to ", what);
  }
  if (!missing.empty()) {
    fail(Status::kTimeout, name_workers(missing), " did not come to ", what, " within ", timeout,
         " s");
  }

  std::vector<std::string> labels;
  labels.reserve(members.size());
  for (const int member : members) {
    labels.push_back(group.labels[member].empty() ? "" : group.labels[member].front());
  }
  for (auto& [member, queue] : group.labels) {
    if (!queue.empty()) queue.pop_front();
  }
  group.open.reset();
  group.sent = 0;
  lock.unlock();
  service_->flush(std::min(deadline.seconds_left(), timeouts::kRpcBarrierFlush));
  return labels;
}

void Worker::barrier(std::string_view name, std::vector<int> members, double timeout) {
  std::sort(members.begin(), members.end());
  members.erase(std::unique(members.begin(), members.end()), members.end());
  require(std::binary_search(members.begin(), members.end(), rank_), "this worker, ", names_[rank_],
          ", is not among those of its barrier");
  timeout = choose_timeout(timeout);
  const std::string workers = name_workers(members);
  const std::vector<std::string> labels =
      exchange_labels(fingerprint(name_ranks(members)) | 1, members, name,
                      cat("barrier \"", name, "\" of ", workers), Deadline(timeout), timeout);
  for (size_t i = 1; i < labels.size(); ++i) {
    if (labels[i] == labels[0]) continue;
    fail(Status::kMismatch, names_[members[0]], " is at barrier \"", labels[0], "\", but ",
         names_[members[i]], " is at \"", labels[i], "\"");
  }
}

// Waits until no call is in flight anywhere, by counting the calls twice.
//
// In each round a worker waits for the answers to all its calls, and then says how many it has
// made. If two rounds agree, nobody made one in between, so none is in flight and no handler can
// make one. A lost worker has no label, and the others go on without it.
void Worker::shut_down(double timeout) {
  if (HandlerPool::is_this_thread()) fail(Status::kOrder, "a handler cannot wait for the shutdown");
  timeout = choose_timeout(timeout);
  const Deadline deadline(timeout);
  while (true) {
    std::unique_lock lock = lock_if_usable();
    if (!await(lock, deadline, [this] { return pending_.empty(); })) {
      fail(Status::kTimeout, "a call to ", names_[pending_.begin()->second.callee],
           " was still running after ", timeout, " s of the shutdown");
    }
    const std::string calls = cat(calls_);
    lock.unlock();
    std::vector<std::string> round =
        exchange_labels(kShutdownGroup, all_ranks(static_cast<int>(names_.size())), calls,
                        "the shutdown", deadline, timeout);
    lock.lock();
    std::vector<int> lost;
    for (int rank = 0; rank < std::ssize(round); ++rank) {
      if (!round[rank].empty()) continue;
      lost.push_back(rank);
      if (!last_round_.empty()) last_round_[rank].clear();
    }
    has_ended_ = round == last_round_ || std::ranges::count(round, kEnded) > 0;
    last_round_ = std::move(round);
    if (!has_ended_) continue;
    if (lost.empty()) return;
    // Those who did hear a lost worker's last label may have begun another round.
    for (int rank = 0; rank < std::ssize(names_); ++rank) {
      service_->send(rank, ArrivalMessage{kShutdownGroup, kEnded}.frame());
    }
    fail(Status::kPeer, names_[lost[0]], " ", lost_[lost[0]], " before the shutdown, which has ",
         "ended without it");
  }
}

}  // namespace shardwise::rpc
