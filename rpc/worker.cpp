// Makes and serves calls, and fails those to a worker that is lost.
#include "rpc/worker.hpp"

#include "comm/failure_note.hpp"
#include "comm/multinode/topology.hpp"

namespace shardwise::rpc {
namespace {

constexpr const char* kCreate = "sw_rpc_create";
// The most memory that a worker's unfinished incoming calls may hold, and what each counts for
// beyond its data.
constexpr size_t kMaxHeldBytes = size_t{4} << 30;
constexpr size_t kBytesPerCall = 1024;

struct WorkerInfo {
  std::array<char, kMaxNameBytes + 1> name{};
  net::Address address;
};

// Returns where to listen: on a local socket, unless the job spans machines or `port` is given.
net::Address own_address(const Communicator& comm, std::optional<int> port) {
  const multinode::Topology* topology = comm.membership().topology.get();
  const net::Address host = topology != nullptr ? topology->host : net::Address();
  if (!port) return host;
  return host.is_local() ? net::resolve({"127.0.0.1", *port}).value() : host.with_port(*port);
}

}  // namespace

void Worker::open(Communicator& comm, const std::function<Settings()>& read) {
  rank_ = comm.rank();
  const net::Token random = comm.share(net::Token::random(), kCreate)[0];
  WorkerInfo own;
  comm.all_or_none(kCreate, [&] {
    settings_ = read();
    settings_.name.copy(own.name.data(), kMaxNameBytes);
    service_.emplace(net::Token::of_job(net::pack(random)), rank_,
                     own_address(comm, settings_.port));
    own.address = service_->address();
    handlers_.emplace(settings_.threads);
  });

  std::vector<net::Address> addresses;
  for (const WorkerInfo& worker : comm.share(own, kCreate)) {
    const auto twin = std::find(names_.begin(), names_.end(), worker.name.data());
    require(twin == names_.end(), "ranks ", twin - names_.begin(), " and ", names_.size(),
            " are both named \"", worker.name.data(), "\"");
    names_.emplace_back(worker.name.data());
    addresses.push_back(worker.address);
  }
  service_->start({.addresses = std::move(addresses),
                   .max_body = kMaxPayloadBytes + 4096,
                   .timeout = comm.timeout(),
                   .on_frame = std::bind_front(&Worker::on_frame, this),
                   .on_lost = std::bind_front(&Worker::on_lost, this),
                   .on_connected = std::bind_front(&Worker::on_connected, this)});
  exit_hook_.emplace([this] { leave(); }, false);
}

Worker::~Worker() {
  exit_hook_.reset();
  despite_errors([this] { leave(); });
  if (handlers_) handlers_->stop();
  if (service_) service_->close();
}

// Says goodbye to the connected workers. It first fails this worker's own calls, which wakes the
// handlers that wait for them, so that those can end.
void Worker::leave() {
  for (int peer = 0; peer < std::ssize(names_); ++peer) {
    on_lost(peer, "was given up, as this worker ends,");
  }
  const std::lock_guard lock(mutex_);
  has_left_ = true;
  for (const int peer : connected_) service_->send(peer, net::Frame::of(kGoodbye));
}

std::unique_lock<std::mutex> Worker::lock_if_usable() {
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
  const auto lock = lock_if_usable();
  if (const auto gone = lost_.find(callee); gone != lost_.end()) {
    future->resolve(Status::kPeer, cat("failed: that worker ", gone->second, " before the call"));
    return future;
  }
  ++calls_;
  pending_[calls_] = {.callee = callee, .future = future};
  frame.body.replace(0, sizeof calls_, net::pack(calls_));  // The id, which is known only now.
  service_->send(callee, std::move(frame));
  return future;
}

void Worker::on_connected(int peer) {
  require(peer < std::ssize(names_), "its rank is wrong");
  const std::lock_guard lock(mutex_);
  connected_.insert(peer);
  if (has_left_) service_->send(peer, net::Frame::of(kGoodbye));
}

void Worker::on_frame(int peer, net::Frame frame) {
  if (frame.type == kCall) return on_call(peer, std::move(frame.body));
  if (frame.type == kReply) return on_reply(peer, ReplyMessage::parse(net::Unpacker(frame.body)));
  if (frame.type == kGoodbye) return on_lost(peer, "destroyed its RPC handle");
  require(frame.type == kArrival, "its type is unknown");
  const ArrivalMessage arrival = ArrivalMessage::parse(net::Unpacker(frame.body));
  const std::lock_guard lock(mutex_);
  groups_[arrival.group].labels[peer].emplace_back(arrival.label);
  changed_.notify_all();
}

void Worker::on_call(int caller, std::string body) {
  const auto kept = std::make_shared<std::string>(std::move(body));
  const CallMessage call = CallMessage::parse(net::Unpacker(*kept));
  if (!settings_.handlers.contains(call.function)) {
    return service_->send(caller, call.reply(ReplyMessage::kUnknownFunction));
  }
  const size_t bytes = kept->size() + kBytesPerCall;
  if (held_bytes_ + bytes > kMaxHeldBytes)
    return service_->send(caller, call.reply(ReplyMessage::kRefused));
  held_bytes_ += bytes;
  handlers_->add(
      [this, caller, call, kept, bytes] {
        despite_errors([&] { serve(caller, call); });  // On an error the caller times out.
        held_bytes_ -= bytes;
      },
      call.is_nested);
}

void Worker::serve(int caller, const CallMessage& call) {
  try {
    std::string reply;
    const bool succeeded = settings_.handlers.find(call.function)->second(caller, call.data, reply);
    require(reply.size() <= kMaxPayloadBytes, "its reply of ", reply.size(),
            " bytes is past the limit of 2^30");
    const auto kind = succeeded ? ReplyMessage::kResult : ReplyMessage::kHandlerFailed;
    service_->send(caller, call.reply(kind, reply));
  } catch (...) {
    const Error error = as_error(std::current_exception());
    service_->send(caller, call.reply(ReplyMessage::kHandlerFailed, error.what()));
  }
}

void Worker::on_reply(int callee, const ReplyMessage& reply) {
  std::unique_lock lock(mutex_);
  const auto entry = pending_.find(reply.id);
  if (entry == pending_.end() || entry->second.callee != callee) return;
  const std::shared_ptr<Future> future = entry->second.future;
  lock.unlock();
  const std::string reason = abridged(reply.data);
  if (reply.kind == ReplyMessage::kResult) {
    future->resolve({}, {}, std::string(reply.data));
  } else if (reply.kind == ReplyMessage::kHandlerFailed) {
    future->resolve(Status::kWorker, cat("failed: ", reason), std::string(reply.data));
  } else if (reply.kind == ReplyMessage::kRefused) {
    future->resolve(Status::kUnavailable,
                    "was refused: that worker's unfinished calls have reached the limit of 4 GiB");
  } else {
    future->resolve(Status::kArgument, "does not exist: that worker has no such function");
  }
  lock.lock();
  pending_.erase(reply.id);
  if (pending_.empty()) changed_.notify_all();
}

// Notes that a worker has died or left, and fails the calls and barriers that wait for it.
void Worker::on_lost(int peer, const std::string& reason) {
  std::vector<std::shared_ptr<Future>> futures;
  std::unique_lock lock(mutex_);
  lost_.try_emplace(peer, reason);
  std::erase_if(pending_, [&](const auto& entry) {
    if (entry.second.callee == peer) futures.push_back(entry.second.future);
    return entry.second.callee == peer;
  });
  changed_.notify_all();
  lock.unlock();
  for (const auto& future : futures) {
    future->resolve(Status::kPeer, cat("failed: that worker ", reason, " before it answered"));
  }
}

}  // namespace shardwise::rpc
