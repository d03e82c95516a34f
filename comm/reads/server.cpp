#include "comm/reads/server.hpp"

#include "comm/call_progress.hpp"
#include "comm/exit_hook.hpp"

namespace shardwise::reads {
namespace {

constexpr int kChildren = 8;
// The ticket of a matcher's question to its parent. Those of `ask` start at 1.
constexpr uint64_t kMatchersTicket = 0;

int parent_of(int rank) { return (rank - 1) / kChildren; }

}  // namespace

Server::Server(const Membership& membership, const net::Token& token, const net::Address& host,
               std::shared_ptr<Device> device)
    : rank_(membership.rank),
      size_(membership.size),
      timeout_(membership.timeout),
      device_(std::move(device)),
      service_(token, rank_, host),
      matcher_(children().size() + 1, rank_ == 0) {}

void Server::start(std::vector<net::Address> addresses) {
  service_.start({.addresses = std::move(addresses),
                  .max_body = kChunkBytes + 64,
                  .timeout = timeout_,
                  .on_frame = std::bind_front(&Server::on_frame, this),
                  .on_lost = std::bind_front(&Server::on_lost, this)});
}

void Server::add_region(size_t number, SharedMemory memory) {
  const std::lock_guard lock(mutex_);
  regions_[number] = std::move(memory);
}

int Server::matcher_rank() const {
  return rank_ == 0 || !children().empty() ? rank_ : parent_of(rank_);
}

uint64_t Server::ask(int peer, FrameType type, std::string_view fields) {
  const std::lock_guard lock(mutex_);
  net::Frame frame = net::Frame::of(type, ++tickets_);
  frame.body += fields;
  service_.send(peer, std::move(frame));
  return tickets_;
}

std::optional<std::string> Server::take_answer(uint64_t ticket, double seconds) {
  std::unique_lock lock(mutex_);
  if (!changed_.wait_for(lock, Seconds(seconds), [&] { return answers_.contains(ticket); })) {
    return std::nullopt;
  }
  return std::move(answers_.extract(ticket).mapped());
}

std::optional<PeerExit> Server::exit_of(int peer) {
  const std::lock_guard lock(mutex_);
  const auto gone = exits_.find(peer);
  return gone != exits_.end() ? std::optional(gone->second) : std::nullopt;
}

void Server::on_frame(int peer, const net::Frame& frame) {
  net::Unpacker fields(frame.body);
  if (frame.type == kSettle) {
    const auto position = fields.take<GatherPosition>();
    const auto verdict = fields.take<Verdict>();
    require(verdict != Verdict::kTogether, "it settles an all-gather");
    return send(matcher_.settle(position, verdict));
  }
  if (frame.type == kSubtreeLeft || frame.type == kRelease) {
    const std::lock_guard lock(mutex_);
    return frame.type == kRelease ? release() : report_if_subtree_left();
  }

  const auto ticket = fields.take<uint64_t>();
  if (frame.type == kRead) return serve_read(peer, ticket, fields.take<ReadQuestion>());
  if (frame.type == kProgress) return serve_progress(peer, ticket);
  if (frame.type == kGather)
    return send(matcher_.ask({peer, ticket}, fields.take<GatherQuestion>()));
  require(frame.type == kAnswer, "its type is unknown");
  if (ticket == kMatchersTicket) return send(matcher_.hear(fields.take<Verdict>()));
  const std::lock_guard lock(mutex_);
  answers_[ticket] = frame.body.substr(sizeof ticket);
  changed_.notify_all();
}

// Ranks that are told to read alone learn from the read that the parent is gone.
void Server::on_lost(int peer, const std::string& reason) {
  if (rank_ > 0 && peer == parent_of(rank_)) send(matcher_.hear(Verdict::kBehind));
  const std::lock_guard lock(mutex_);
  exits_[peer] = {.how = reason};
  release();
}

void Server::serve_read(int peer, uint64_t ticket, const ReadQuestion& read) {
  std::unique_lock lock(mutex_);
  ++questions_served_;
  const auto found = regions_.find(read.region);
  const SharedMemory region = found != regions_.end() ? found->second : SharedMemory();
  lock.unlock();
  read.require_within(region.bytes());
  net::Frame answer = net::Frame::of(kAnswer, ticket);
  answer.body.resize(sizeof ticket + read.bytes);
  device_->copy_now(answer.body.data() + sizeof ticket, region.data() + read.offset, read.bytes);
  service_.send(peer, std::move(answer));
}

void Server::serve_progress(int peer, uint64_t ticket) {
  net::Frame answer = net::Frame::of(kAnswer, ticket);
  answer.body += pack_progress(CallProgress::of_process());
  service_.send(peer, std::move(answer));
}

void Server::send(const GatherMatcher::Messages& due) {
  for (const auto& [asker, verdict] : due.answers) {
    service_.send(asker.rank, net::Frame::of(kAnswer, asker.ticket, verdict));
  }
  const int parent = parent_of(rank_);
  if (due.settled) {
    service_.send(parent, net::Frame::of(kSettle, due.settled->first, due.settled->second));
  }
  if (!due.question) return;
  if (exit_of(parent)) return send(matcher_.hear(Verdict::kBehind));
  service_.send(parent, net::Frame::of(kGather, kMatchersTicket, *due.question));
}

std::vector<int> Server::children() const {
  std::vector<int> ranks;
  for (int child = rank_ * kChildren + 1; child < size_ && parent_of(child) == rank_; ++child) {
    ranks.push_back(child);
  }
  return ranks;
}

std::vector<int> Server::neighbours() const {
  std::vector<int> ranks = children();
  if (rank_ > 0) ranks.push_back(parent_of(rank_));
  return ranks;
}

// The connections show if a neighbour dies.
void Server::leave() {
  const std::lock_guard lock(mutex_);
  if (std::exchange(has_left_, true) || is_released_) return;
  for (const int neighbour : neighbours()) service_.connect(neighbour);
  report_if_subtree_left();
}

void Server::report_if_subtree_left() {
  if (++parts_left_ != children().size() + 1) return;
  if (rank_ == 0) return release();
  service_.send(parent_of(rank_), net::Frame::of(kSubtreeLeft));
}

void Server::release() {
  changed_.notify_all();
  if (std::exchange(is_released_, true)) return;
  for (const int neighbour : neighbours()) {
    if (!exits_.contains(neighbour)) service_.send(neighbour, net::Frame::of(kRelease));
  }
}

bool Server::wait_for_release(double seconds) {
  std::unique_lock lock(mutex_);
  for (std::optional<uint64_t> served; served != questions_served_ && !is_released_;) {
    served = questions_served_;
    changed_.wait_for(lock, Seconds(seconds), [this] { return is_released_; });
  }
  return is_released_;
}

void Server::retire(std::shared_ptr<Server> server) {
  server->leave();
  std::unique_lock lock(server->mutex_);
  const auto is_released = [server] { return server->is_released_; };
  if (server->changed_.wait_for(lock, Seconds(timeouts::kLeaveTogether), is_released)) return;
  lock.unlock();
  std::thread([server = std::move(server), is_released] {
    std::unique_lock own_lock(server->mutex_);
    server->changed_.wait(own_lock, is_released);
    own_lock.unlock();
    server->close();
  }).detach();
}

// Peers that wait for this rank in a collective must first learn that it will not come. A process
// that has failed waits for nobody.
void Server::linger_at_exit(int status) {
  if (status == 0 && ExitHook::run_all(false)) wait_for_release(timeout_);
  close();
}

void Server::close() {
  std::call_once(closed_, [this] {
    despite_errors([this] { service_.close(); });
    const std::lock_guard lock(mutex_);
    regions_.clear();
    device_.reset();
  });
}

}  // namespace shardwise::reads
