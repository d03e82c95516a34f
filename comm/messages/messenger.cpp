// Drives the conversations, sleeps when nothing moves, and ends waits that cannot succeed.
#include "comm/messages/messenger.hpp"

#include <hwy/cache_control.h>

#include <set>

namespace shardwise::messages {
namespace {

// How often a wait looks for progress before it yields. A peer on another core answers by then.
constexpr int kSpins = 32;

bool are_done(std::span<const RequestPtr> requests) {
  return std::ranges::all_of(requests, [](const RequestPtr& each) { return each->is_done; });
}

}  // namespace

void Messenger::post(const RequestPtr& request) {
  const Lock lock(mutex_);
  if (!thread_.joinable()) thread_ = std::thread([this] { run_thread(); });
  add(request);
  changed_.notify_all();
}

void Messenger::run(const Exchange& exchange, const std::function<void()>& agree) {
  const bool is_collective = !exchange.label.empty();
  std::vector<RequestPtr> requests;
  requests.reserve(exchange.transfers.size());
  for (const Transfer& transfer : exchange.transfers) {
    requests.push_back(
        std::make_shared<Request>(Request{.transfer = transfer,
                                          .tag = is_collective ? kCollectiveTag : kOrderedTag,
                                          .path = exchange.is_dry ? Path::kNoData : Path::kHost,
                                          .label = exchange.label}));
  }
  Lock lock(mutex_);
  for (const RequestPtr& request : requests) {
    if (request->transfer.is_send) add(request);
  }
  if (is_collective) {
    lock.unlock();
    try {
      agree();
    } catch (const std::exception&) {
      lock.lock();
      fail_open_requests();
      throw;
    }
    lock.lock();
  }
  for (const RequestPtr& request : requests) {
    if (!request->transfer.is_send) add(request);
  }
  wait(lock, requests, HUGE_VAL);
}

Conversation& Messenger::conversation_with(int peer) {
  GpuLane* lane = lane_ ? &*lane_ : nullptr;
  return conversations_.try_emplace(peer, rank_, peer, *link_, lane).first->second;
}

void Messenger::add(const RequestPtr& request) {
  try {
    health_.check();
    Conversation& conversation = conversation_with(request->transfer.peer);
    conversation.post(request);
    // Only the messenger's thread and its waiters launch, since a launch may wait for the peer.
    if (!lane_) conversation.advance();
    if (pausing_ > 0) link_->wake();
  } catch (const std::exception&) {
    fail_open_requests();
    health_.check();
  }
}

bool Messenger::wait(std::span<const RequestPtr> requests, double seconds) {
  Lock lock(mutex_);
  return wait(lock, requests, seconds);
}

bool Messenger::wait(Lock& lock, std::span<const RequestPtr> requests, double seconds) {
  ++waiters_;
  Waiting waiting{.idle = {}, .deadline = Deadline(seconds)};
  Stopwatch uncounted;
  Deadline next_poll(timeouts::kMessagePoll);
  try {
    for (bool is_last = false; !is_last && !are_done(requests);) {
      step(lock, waiting);
      if (are_done(requests)) break;
      is_last = waiting.deadline.passed();
      if (!is_last && !next_poll.passed()) continue;
      next_poll = Deadline(timeouts::kMessagePoll);
      lock.unlock();  // The program's check may call the library.
      const bool is_cut_short = !is_last && is_interrupted();
      lock.lock();
      if (are_done(requests)) break;
      if (is_cut_short) {
        fail(Status::kPeer, "rank ", rank_,
             is_finishing_ ? " left during " : " was interrupted while it waited in ",
             describe(requests));
      }
      check_peers(requests);
      check_time(requests, std::exchange(uncounted, {}).seconds());
    }
  } catch (const std::exception&) {
    fail_open_requests();
  }
  --waiters_;
  if (thread_.joinable() && has_open()) changed_.notify_all();
  for (const RequestPtr& request : requests) {
    if (request->error) throw Error(*request->error);
  }
  return are_done(requests);
}

// Makes progress if it can, and otherwise pauses: first by spinning and yielding, and later by
// sleeping. A failure of another rank is looked for only then, so that a message that has arrived
// is still received.
void Messenger::step(Lock& lock, Waiting& waiting) {
  const bool polls = std::ranges::any_of(conversations_, [](const auto& entry) {
    return !entry.second.open().empty() && entry.second.needs_polling();
  });
  const double idle = waiting.idle.seconds();
  const bool sleeps = idle > (polls ? timeouts::kWireYield : timeouts::kShmYield);
  const uint32_t ticket = sleeps ? link_->take_ticket() : 0;
  bool has_moved = advance();
  for (int spins = polls || sleeps ? 0 : kSpins; spins > 0 && !has_moved; --spins) {
    hwy::Pause();
    has_moved = advance();
  }
  if (has_moved) {
    waiting.idle = {};
    if (pausing_ > 0) link_->wake();
    return;
  }
  health_.check();
  if (waiting.deadline.passed()) return;

  ++pausing_;
  lock.unlock();
  if (sleeps) {
    const double interval = polls ? timeouts::kWirePoll.interval(idle) : timeouts::kShmPoll;
    link_->sleep(ticket, std::min(interval, waiting.deadline.seconds_left()));
  } else {
    std::this_thread::yield();
  }
  lock.lock();
  if (--pausing_ == 0 && is_stopping_) changed_.notify_all();
}

bool Messenger::advance() {
  bool any = link_->advance();
  for (auto& [peer, conversation] : conversations_) {
    if (conversation.open().empty() && !is_finishing_) continue;
    any |= conversation.advance();
    if (is_finishing_ && conversation.has_unmatched_offer()) {
      fail(Status::kMismatch, "rank ", rank_, " is leaving, but ",
           conversation.describe_unmatched(), ". Every send must be received.");
    }
  }
  return any;
}

bool Messenger::has_open() const {
  return std::ranges::any_of(conversations_,
                             [](const auto& entry) { return !entry.second.open().empty(); });
}

// Throws if the peer of an unfinished request is gone. It may have done its part just before it
// went, so a death counts only after a grace period, and what has arrived is taken first.
void Messenger::check_peers(std::span<const RequestPtr> requests) {
  if (!next_peer_check_.passed()) return;
  next_peer_check_ = Deadline(timeouts::kMessagePoll / 2);
  for (const RequestPtr& request : requests) {
    const int peer = request->transfer.peer;
    const std::optional<PeerExit> gone = request->is_done ? std::nullopt : link_->exit_of(peer);
    if (!gone) continue;
    if (!gone->is_orderly && deaths_[peer].seconds() < timeouts::kPeerExitGrace) continue;
    while (advance()) {
    }
    if (request->is_done || (request->is_launched && gone->is_orderly)) continue;
    health_.raise_peer_exit(peer, *gone, describe(requests));
  }
}

// Adds `waited` seconds to the unfinished requests, and throws if one has reached the timeout. A
// request that waits for its own stream does not wait for its peer.
void Messenger::check_time(std::span<const RequestPtr> requests, double waited) {
  std::set<int> late;
  for (const RequestPtr& request : requests) {
    if (request->is_done || (request->event && !request->is_launched && !request->event->wait(0))) {
      continue;
    }
    request->waited += std::min(waited, std::exchange(request->since_counted, {}).seconds());
    if (request->waited >= health_.timeout()) late.insert(request->transfer.peer);
    if (request->waited >= health_.timeout() / 2 && !std::exchange(request->has_complained, true)) {
      conversations_.at(request->transfer.peer).complain(request);
    }
  }
  if (late.empty()) return;
  const std::string theirs = conversations_.at(*late.begin()).describe_unmatched();
  health_.raise_timeout({late.begin(), late.end()},
                        describe(requests) + (theirs.empty() ? "" : cat(", and ", theirs)));
}

std::string Messenger::describe(std::span<const RequestPtr> requests) const {
  constexpr size_t kMostNamed = 4;
  if (!requests.front()->label.empty()) return requests.front()->label;
  std::vector<std::string> names;
  for (const RequestPtr& request : requests) {
    if (!request->is_done) names.push_back(request->describe());
  }
  if (names.size() > kMostNamed) {
    names[kMostNamed - 1] = cat(names.size() - kMostNamed + 1, " more");
    names.resize(kMostNamed);
  }
  return joined(names, " and ", std::identity());
}

// Fails all ranks with the exception that is being handled, and ends every request with the first
// failure. No buffer is touched afterwards.
void Messenger::fail_open_requests() {
  if (link_ == nullptr) return;
  const Error cause = as_error(std::current_exception());
  const Error failure =
      cause.is_fatal()
          ? health_.fail_all(cause.status(), cause.what())
          : health_.fail_all(Status::kSystem, cat("on rank ", rank_, ", ", cause.what()));
  if (lane_ && thread_.joinable()) despite_errors([this] { lane_->abort(); });
  for (const auto& [peer, conversation] : conversations_) {
    for (const RequestPtr& request : conversation.open()) {
      request->error = failure;
      request->is_done = true;
      request->event.reset();
    }
  }
  conversations_.clear();
  link_->wake();
}

void Messenger::run_thread() {
  Lock lock(mutex_);
  for (Waiting waiting; !is_stopping_;) {
    if (waiters_ > 0 || !has_open()) {
      changed_.wait(lock);
      waiting = {};
      continue;
    }
    try {
      step(lock, waiting);
    } catch (const std::exception&) {
      despite_errors([this] { fail_open_requests(); });
    }
    // A long message must not keep the callers from the mutex.
    lock.unlock();
    std::this_thread::yield();
    lock.lock();
  }
}

void Messenger::finish(double seconds) {
  Lock lock(mutex_);
  if (!thread_.joinable()) return;
  try {
    const Error cancelled(Status::kPeer, cat("rank ", rank_, " destroyed its communicator before ",
                                             "a send had matched this receive"));
    std::vector<RequestPtr> rest;
    for (auto& [peer, conversation] : conversations_) {
      conversation.cancel_unmatched(cancelled);
      rest.insert(rest.end(), conversation.open().begin(), conversation.open().end());
    }
    is_finishing_ = true;
    if (!wait(lock, rest, std::min(seconds, timeouts::kLeaverListens)) && seconds > 0) {
      // Ranks that all leave, and wait for each other's receives in a cycle, find that out so.
      for (int peer = 0; peer < size_; ++peer) {
        if (peer != rank_) conversation_with(peer).listen_for_good();
      }
    }
    if (!wait(lock, rest, seconds)) {
      fail(Status::kPeer, "rank ", rank_, " left during ", describe(rest));
    }
  } catch (const std::exception&) {
    despite_errors([this] { fail_open_requests(); });
  }
  is_finishing_ = false;
  is_stopping_ = true;
  changed_.notify_all();
  link_->wake();
  std::thread thread = std::move(thread_);
  lock.unlock();
  thread.join();
  lock.lock();
  changed_.wait(lock, [this] { return pausing_ == 0; });
  is_stopping_ = false;
}

void Messenger::close() {
  finish(HUGE_VAL);
  const Lock lock(mutex_);
  conversations_.clear();
  lane_.reset();
  link_.reset();
}

}  // namespace shardwise::messages
