// Starts, tests and abandons a rank's messages.
#include "comm/multinode/message_queue.hpp"

#include <set>

#include "core/buffer.hpp"

namespace shardwise::multinode {

MessageQueue::MessageQueue(std::shared_ptr<Wire> wire, std::vector<Contact> contacts, int rank,
                           size_t bytes)
    : wire_(std::move(wire)),
      contacts_(std::move(contacts)),
      rank_(rank),
      bytes_(round_up(bytes, sizeof(Line))),
      lines_(std::make_unique_for_overwrite<Line[]>(2 * bytes_ / sizeof(Line))),
      done_(contacts_.size()) {}

MessageQueue::~MessageQueue() {
  for (const Pending& message : pending_) {
    if (!wire_->abandon(message.request)) static_cast<void>(lines_.release());
  }
}

void MessageQueue::send(int peer, Channel channel, std::byte* data, size_t bytes,
                        Continuation then) {
  const int tag = contacts_[peer].tag + static_cast<int>(channel);
  start({.is_send = true, .peer = peer, .tag = tag, .data = data, .bytes = bytes}, channel,
        std::move(then));
}

void MessageQueue::receive(int peer, Channel channel, std::byte* data, size_t bytes,
                           Continuation then) {
  const int tag = contacts_[rank_].tag + static_cast<int>(channel);
  start({.peer = peer, .tag = tag, .data = data, .bytes = bytes}, channel, std::move(then));
}

// Makes a call to the wire, and names `peer` in its error.
template <class Call>
auto MessageQueue::with_peer(int peer, const Call& call) {
  try {
    return call();
  } catch (const Error& error) {
    if (error.status() == Status::kPeer) {
      fail(Status::kPeer, "rank ", peer, " died or cannot be reached, says the transport of rank ",
           rank_);
    }
    fail(Status::kSystem, "a message between rank ", rank_, " and rank ", peer,
         " failed: ", error.what());
  }
}

// Starts `message`, whose peer is still a rank of the communicator and not yet of the wire.
void MessageQueue::start(Message message, Channel channel, Continuation then) {
  if (message.bytes == 0) return;
  const int peer = std::exchange(message.peer, contacts_[message.peer].wire_rank);
  if (done_[peer] == 0) on_first_use(peer);
  // The room is reserved first, so that a started message is never lost to an exception.
  if (pending_.size() == pending_.capacity()) pending_.reserve(2 * pending_.size() + 1);
  void* request = with_peer(peer, [&] { return wire_->start(message); });
  pending_.push_back(
      {.peer = peer, .channel = channel, .request = request, .then = std::move(then)});
}

bool MessageQueue::advance() {
  if (!pending_.empty()) wire_->progress();
  return test_all();
}

bool MessageQueue::test_all() {
  bool any = false;
  for (size_t i = 0; i < pending_.size();) {
    if (!with_peer(pending_[i].peer, [&] { return wire_->test(pending_[i].request); })) {
      ++i;
      continue;
    }
    std::swap(pending_[i], pending_.back());
    const Pending done = std::move(pending_.back());
    pending_.pop_back();
    ++done_[done.peer];
    any = true;
    if (done.then) done.then();
  }
  return any;
}

void MessageQueue::finish(const Poll& poll, std::optional<Channel> channel) {
  const auto is_awaited = [&](const Pending& each) { return !channel || each.channel == channel; };
  Deadline next_poll(timeouts::kMessagePoll);
  for (Stopwatch idle; std::ranges::any_of(pending_, is_awaited);) {
    if (test_all()) {
      idle = {};
    } else if (next_poll.passed()) {
      std::set<int> awaited;
      for (const Pending& message : pending_) {
        if (is_awaited(message)) awaited.insert(message.peer);
      }
      poll({awaited.begin(), awaited.end()}, idle.seconds());
      next_poll = Deadline(timeouts::kMessagePoll);
    } else {
      wire_->pause(idle.seconds());
    }
  }
}

}  // namespace shardwise::multinode
