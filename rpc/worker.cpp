#include "rpc/worker.hpp"

#include "comm/failure_note.hpp"
#include "comm/multinode/topology.hpp"

namespace shardwise::rpc {
namespace {

constexpr const char* kCreate = "sw_rpc_create";
// What the calls that wait for a worker or run on it may take, with so much for each beyond its
// data.
constexpr size_t kMaxHeldBytes = size_t{4} << 30;
constexpr size_t kBytesPerCall = 1024;

struct Card {
  std::array<char, kMaxNameBytes + 1> name{};
  net::Address address;
  net::Token token = net::Token::random();
};

// Local sockets, unless the job spans machines or a port is asked for.
net::Address own_address(const Communicator& comm, std::optional<int> port) {
  const multinode::Topology* topology = comm.membership().topology.get();
  const net::Address host = topology != nullptr ? topology->door.host : net::Address();
  if (!port) return host;
  return host.is_local() ? net::resolve({"127.0.0.1", *port}).value() : host.with_port(*port);
}

}  // namespace

void Worker::open(Communicator& comm, const std::function<Settings()>& read) {
  rank_ = comm.rank();
  Card own;
  comm.all_or_none(kCreate, [&] {
    settings_ = read();
    settings_.name.copy(own.name.data(), kMaxNameBytes);
    network_ = std::make_unique<net::Network>(own_address(comm, settings_.port));
    own.address = network_->address();
    handlers_ = std::make_unique<HandlerPool>(settings_.threads);
  });

  const std::vector<Card> cards = comm.share(own, kCreate);
  net::Network::Plan plan{rank_,
                          {},
                          net::Token::of_job(net::pack(cards[0].token)),
                          kMaxPayloadBytes + 4096,
                          comm.timeout(),
                          {},
                          {}};
  for (const Card& card : cards) {
    const auto twin = std::find(names_.begin(), names_.end(), card.name.data());
    require(twin == names_.end(), "ranks ", twin - names_.begin(), " and ", names_.size(),
            " are both named \"", card.name.data(), "\"");
    names_.emplace_back(card.name.data());
    plan.addresses.push_back(card.address);
  }
  plan.received = [this](int peer, net::Frame frame) { receive(peer, std::move(frame)); };
  plan.lost = [this](int peer, const std::string& how) { lose(peer, how); };
  plan.connected = [this](int peer) {
    require(peer < std::ssize(names_), "its rank is wrong");
    const std::lock_guard lock(mutex_);
    connected_.insert(peer);
    if (has_left_) network_->send(peer, {kGoodbye, {}});
  };
  network_->start(std::move(plan));
  exit_hook_.emplace([this] { leave(); }, false);
}

Worker::~Worker() {
  exit_hook_.reset();
  despite_errors([this] { leave(); });
  if (handlers_) handlers_->stop();
  if (network_) network_->close();
}

// It also wakes the handlers that wait for other workers, so that they can end.
void Worker::leave() {
  for (int peer = 0; peer < std::ssize(names_); ++peer)
    lose(peer, "was given up, as this worker ends,");
  const std::lock_guard lock(mutex_);
  has_left_ = true;
  for (const int peer : connected_) network_->send(peer, {kGoodbye, {}});
}

std::unique_lock<std::mutex> Worker::enter() {
  if (is_inherited()) {
    fail(Status::kOrder, "this RPC handle belongs to the process that this one was forked from");
  }
  std::unique_lock lock(mutex_);
  if (has_ended_) fail(Status::kOrder, "RPC has been shut down");
  return lock;
}

int Worker::rank_of(std::string_view name) const {
  const auto found = std::find(names_.begin(), names_.end(), name);
  require(found != names_.end(), "there is no worker \"", name, "\". The first is \"",
          names_.front(), "\", and the last \"", names_.back(), "\".");
  return static_cast<int>(found - names_.begin());
}

double Worker::choose_timeout(double given) const {
  require(given >= 0, "timeout must be at least 0, but is ", given);
  return given > 0 ? given : settings_.timeout;
}

std::shared_ptr<Future> Worker::call(int callee, std::string_view function, std::string_view data,
                                     double timeout) {
  require(data.size() <= kMaxPayloadBytes, data.size(), " bytes are past the limit of 2^30");
  auto future = std::make_shared<Future>(cat("\"", function, "\" on ", names_[callee]),
                                         choose_timeout(timeout));
  net::Frame frame = CallMessage{0, HandlerPool::is_this_thread(), function, data}.frame();
  const auto lock = enter();
  if (const auto gone = lost_.find(callee); gone != lost_.end()) {
    future->settle(Status::kPeer, cat("failed: that worker ", gone->second, " before the call"));
    return future;
  }
  pending_[++calls_] = {callee, future};
  frame.body.replace(0, sizeof calls_, net::pack(calls_));  // The long copy was made unlocked.
  network_->send(callee, std::move(frame));
  return future;
}

void Worker::receive(int peer, net::Frame frame) {
  if (frame.type == kCall) return accept(peer, std::move(frame.body));
  if (frame.type == kReply) return complete(peer, ReplyMessage::parse(net::Unpacker(frame.body)));
  if (frame.type == kGoodbye) return lose(peer, "destroyed its RPC handle");
  require(frame.type == kNotice, "its type is unknown");
  const NoticeMessage notice = NoticeMessage::parse(net::Unpacker(frame.body));
  const std::lock_guard lock(mutex_);
  circles_[notice.circle].words[peer].emplace_back(notice.word);
  changed_.notify_all();
}

void Worker::accept(int caller, std::string body) {
  const auto kept = std::make_shared<std::string>(std::move(body));
  const CallMessage call = CallMessage::parse(net::Unpacker(*kept));
  if (!settings_.handlers.contains(call.function)) {
    return network_->send(caller,
                          ReplyMessage{call.id, ReplyMessage::kUnknownFunction, {}}.frame());
  }
  const size_t bytes = kept->size() + kBytesPerCall;
  if (held_bytes_ + bytes > kMaxHeldBytes) {
    return network_->send(caller, ReplyMessage{call.id, ReplyMessage::kRefused, {}}.frame());
  }
  held_bytes_ += bytes;
  handlers_->add(
      [this, caller, call, kept, bytes] {
        despite_errors([&] { serve(caller, call); });  // Then the caller has its timeout.
        held_bytes_ -= bytes;
      },
      call.is_nested);
}

void Worker::serve(int caller, const CallMessage& call) {
  const auto answer = [&](bool succeeded, std::string_view data) {
    const auto kind = succeeded ? ReplyMessage::kResult : ReplyMessage::kHandlerFailed;
    network_->send(caller, ReplyMessage{call.id, kind, data}.frame());
  };
  try {
    std::string reply;
    const bool succeeded = settings_.handlers.find(call.function)->second(caller, call.data, reply);
    require(reply.size() <= kMaxPayloadBytes, "its reply of ", reply.size(),
            " bytes is past the limit of 2^30");
    answer(succeeded, reply);
  } catch (...) {
    answer(false, as_error(std::current_exception()).what());
  }
}

void Worker::complete(int callee, const ReplyMessage& reply) {
  std::unique_lock lock(mutex_);
  const auto entry = pending_.find(reply.id);
  if (entry == pending_.end() || entry->second.callee != callee) return;
  const std::shared_ptr<Future> future = entry->second.future;
  lock.unlock();
  const std::string reason = abridged(reply.data);
  if (reply.kind == ReplyMessage::kResult) {
    future->settle({}, {}, std::string(reply.data));
  } else if (reply.kind == ReplyMessage::kHandlerFailed) {
    future->settle(Status::kWorker, cat("failed: ", reason), std::string(reply.data));
  } else if (reply.kind == ReplyMessage::kRefused) {
    future->settle(Status::kUnavailable,
                   "was refused: that worker's unfinished calls have reached the limit of 4 GiB");
  } else {
    future->settle(Status::kArgument, "does not exist: that worker has no such function");
  }
  lock.lock();
  pending_.erase(reply.id);
  if (pending_.empty()) changed_.notify_all();
}

void Worker::lose(int peer, const std::string& how) {
  std::vector<std::shared_ptr<Future>> futures;
  std::unique_lock lock(mutex_);
  lost_.try_emplace(peer, how);
  std::erase_if(pending_, [&](const auto& entry) {
    if (entry.second.callee == peer) futures.push_back(entry.second.future);
    return entry.second.callee == peer;
  });
  changed_.notify_all();
  lock.unlock();
  for (const auto& future : futures) {
    future->settle(Status::kPeer, cat("failed: that worker ", how, " before it answered"));
  }
}

}  // namespace shardwise::rpc
