// Barriers and the shutdown. In a meeting each member tells all the others, so that each can name
// who is missing.
#include "core/hash.hpp"
#include "core/interruption.hpp"
#include "rpc/worker.hpp"

namespace shardwise::rpc {
namespace {

constexpr uint64_t kShutdownCircle = 0;
// A word of the shutdown, from a worker that has ended it without some who were lost.
constexpr std::string_view kEnded = "ended";

}  // namespace

std::string Worker::name_workers(const std::vector<int>& ranks) const {
  return joined(ranks, ", ", [this](int rank) { return names_[rank]; });
}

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

std::vector<std::string> Worker::meet(uint64_t key, const std::vector<int>& members,
                                      std::string_view word, const std::string& what,
                                      const Deadline& deadline, double timeout) {
  const HandlerPool::Break pause;
  std::unique_lock lock = enter();
  Circle& circle = circles_[key];
  if (circle.is_awaited) fail(Status::kOrder, "another thread already waits for these workers");
  const bool is_shutdown = key == kShutdownCircle;
  if (circle.open && *circle.open != word && !is_shutdown) {
    fail(Status::kOrder, "barrier \"", *circle.open,
         "\" of these workers timed out and is still open");
  }
  if (!circle.open) circle.open = word;
  for (; circle.told < members.size(); ++circle.told) {
    network_->send(members[circle.told], NoticeMessage{key, *circle.open}.frame());
  }

  std::vector<int> missing;
  const auto is_lost = [this](int member) { return lost_.contains(member); };
  circle.is_awaited = true;
  Owner awaiting(&circle, [](void* awaited) { static_cast<Circle*>(awaited)->is_awaited = false; });
  await(lock, deadline, [&] {
    missing = members;
    std::erase_if(missing, [&](int member) {
      return !circle.words[member].empty() || (is_shutdown && is_lost(member));
    });
    return missing.empty() || std::any_of(missing.begin(), missing.end(), is_lost);
  });
  awaiting.reset();
  if (const auto gone = std::find_if(missing.begin(), missing.end(), is_lost);
      gone != missing.end()) {
    fail(Status::kPeer, names_[*gone], " ", lost_[*gone], " before it came to ", what);
  }
  if (!missing.empty()) {
    fail(Status::kTimeout, name_workers(missing), " did not come to ", what, " within ", timeout,
         " s");
  }

  std::vector<std::string> words;
  words.reserve(members.size());
  for (const int member : members) {
    words.push_back(circle.words[member].empty() ? "" : circle.words[member].front());
  }
  for (auto& [member, queue] : circle.words) {
    if (!queue.empty()) queue.pop_front();
  }
  circle.open.reset();
  circle.told = 0;
  lock.unlock();
  network_->flush(std::min(deadline.seconds_left(), 1.0));  // This process may exit next.
  return words;
}

void Worker::barrier(std::string_view name, std::vector<int> members, double timeout) {
  std::sort(members.begin(), members.end());
  members.erase(std::unique(members.begin(), members.end()), members.end());
  require(std::binary_search(members.begin(), members.end(), rank_), "this worker, ", names_[rank_],
          ", is not among those of its barrier");
  timeout = choose_timeout(timeout);
  const std::string workers = name_workers(members);
  const std::vector<std::string> words =
      meet(fingerprint(name_ranks(members)) | 1, members, name,
           cat("barrier \"", name, "\" of ", workers), Deadline(timeout), timeout);
  for (size_t i = 1; i < words.size(); ++i) {
    if (words[i] == words[0]) continue;
    fail(Status::kMismatch, names_[members[0]], " is at barrier \"", words[0], "\", but ",
         names_[members[i]], " is at \"", words[i], "\"");
  }
}

// In each wave a worker waits for the answers to all its calls, and then says how many it has made.
// If two waves agree, nobody made one in between, so none is in flight and no handler can make one.
// A lost worker has no word, and the others go on without it.
void Worker::shut_down(double timeout) {
  if (HandlerPool::is_this_thread()) fail(Status::kOrder, "a handler cannot wait for the shutdown");
  timeout = choose_timeout(timeout);
  const Deadline deadline(timeout);
  while (true) {
    std::unique_lock lock = enter();
    if (!await(lock, deadline, [this] { return pending_.empty(); })) {
      fail(Status::kTimeout, "a call to ", names_[pending_.begin()->second.callee],
           " was still running after ", timeout, " s of the shutdown");
    }
    const std::string calls = cat(calls_);
    lock.unlock();
    std::vector<std::string> wave =
        meet(kShutdownCircle, all_ranks(static_cast<int>(names_.size())), calls, "the shutdown",
             deadline, timeout);
    lock.lock();
    std::vector<int> lost;
    for (int rank = 0; rank < std::ssize(wave); ++rank) {
      if (!wave[rank].empty()) continue;
      lost.push_back(rank);
      if (!last_wave_.empty()) last_wave_[rank].clear();
    }
    has_ended_ = wave == last_wave_ || std::ranges::count(wave, kEnded) > 0;
    last_wave_ = std::move(wave);
    if (!has_ended_) continue;
    if (lost.empty()) return;
    // Those who did hear a lost worker's last word may have begun another wave.
    for (int rank = 0; rank < std::ssize(names_); ++rank) {
      network_->send(rank, NoticeMessage{kShutdownCircle, kEnded}.frame());
    }
    fail(Status::kPeer, names_[lost[0]], " ", lost_[lost[0]], " before the shutdown, which has ",
         "ended without it");
  }
}

}  // namespace shardwise::rpc
