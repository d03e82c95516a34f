// Keeps the connections of a Service, and decides when a peer is lost.
#include "net/service.hpp"

#include <asio/post.hpp>
#include <map>

#include "core/deadline.hpp"
#include "net/endpoint.hpp"

namespace shardwise::net {

// The part of a service that queued handlers share, so it may outlive the service. Apart from the
// counter `pending`, it is used only on the network thread or under an Endpoint::Pause.
class Service::State final : public std::enable_shared_from_this<State>, public Listener::Client {
 public:
  State(asio::io_context& io, const Token& token, int rank) : io_(io), token_(token), rank_(rank) {}

  // Runs `work` on the network thread, unless the service has been closed by then.
  template <class Work>
  void post(Work work) {
    asio::post(io_, [self = shared_from_this(), work = std::move(work)]() mutable {
      if (self->is_running) work(*self);
    });
  }

  void start(Options options) {
    options_ = std::move(options);
    if (listener) listener->start_accepting();
    for (const auto& [peer, waiting] : Connections(connections_)) waiting->admit(options_);
  }

  // Returns the connection that frames to `peer` take, and makes it if there is none. Returns null
  // for this rank, and for a peer without an address.
  std::shared_ptr<Connection> route_to(int peer) {
    if (const auto known = routes_.find(peer); known != routes_.end()) return known->second;
    if (peer == rank_ || peer < 0 || peer >= std::ssize(options_.addresses)) return nullptr;
    auto connection = std::make_shared<Connection>(*this, Protocol::socket(io_),
                                                   Handshake::of_caller(token_, rank_, peer));
    add(connection);
    connection->connect(options_);
    return connection;
  }

  void send(int peer, Frame frame, std::function<void()> on_sent) {
    const auto done = [self = shared_from_this(), on_sent = std::move(on_sent)] {
      if (on_sent && self->is_running) on_sent();
      self->pending.add(-1);
    };
    if (peer == rank_) {
      done();
      options_.on_frame(peer, std::move(frame));
    } else if (const std::shared_ptr<Connection> connection = route_to(peer)) {
      connection->write(std::move(frame), done);
    } else {
      done();
    }
  }

  void redirect(int peer, const Address& address) {
    options_.addresses.at(peer) = address;
    routes_.erase(peer);
    while (connections_.contains(peer)) connections_.find(peer)->second->end({});
  }

  // Has each connection send its queue and then shut down, upon which the peer closes it.
  void begin_draining() {
    is_draining_ = true;
    for (const auto& [peer, connection] : connections_) connection->finish();
    if (connections_.empty()) pending.add(-1);
  }

  void disconnect() {
    while (!connections_.empty()) connections_.begin()->second->end({});
    routes_.clear();
  }

  // A number that other threads can wait on.
  class Counter {
   public:
    void add(int change) {
      const std::lock_guard lock(mutex_);
      value_ += change;
      if (value_ <= 0) changed_.notify_all();
    }
    void wait_for_zero(double seconds) {
      std::unique_lock lock(mutex_);
      changed_.wait_until(lock, Deadline(seconds).end(), [this] { return value_ <= 0; });
    }

   private:
    std::mutex mutex_;
    std::condition_variable changed_;
    int value_ = 0;
  };

  std::shared_ptr<Listener> listener;
  // True from Service::start to Service::close.
  bool is_running = false;
  // Counts the frames that have yet to be sent, and one more while the connections drain.
  Counter pending;

 private:
  using Connections = std::multimap<int, std::shared_ptr<Connection>>;

  void add(const std::shared_ptr<Connection>& connection) {
    if (options_.follows_latest || !connections_.contains(connection->peer())) {
      routes_[connection->peer()] = connection;
    }
    connections_.emplace(connection->peer(), connection);
  }

  bool claim(Connection& connection, const Frame& response) override {
    if (!connection.authenticate(response, token_, rank_, *this)) return false;
    add(connection.shared_from_this());
    if (is_running) connection.admit(options_);
    return true;
  }

  void on_connected(Connection& connection) override {
    if (is_draining_) connection.finish();
    options_.on_connected(connection.peer());
  }

  void on_frame(Connection& connection, Frame frame) override {
    options_.on_frame(connection.peer(), std::move(frame));
  }

  void on_end(Connection& connection, const std::string& reason) override {
    std::erase_if(connections_, [&](const auto& each) { return each.second.get() == &connection; });
    if (is_draining_ && connections_.empty()) pending.add(-1);
    if (!is_running) return;
    const int peer = connection.peer();
    if (const auto [first, end] = connections_.equal_range(peer); first != end) {
      if (options_.follows_latest) routes_[peer] = std::prev(end)->second;
    } else if (connection.is_closed_by_peer()) {
      options_.on_closed(peer);
    }
    report_loss(peer, reason, timeouts::kPeerLostMaxDelays);
  }

  // Reports `peer` as lost if it has no connection left. Its last frames may be on a connection
  // that the listener has yet to accept or authenticate, so this first waits for that, at least
  // once and at most `delays` times.
  void report_loss(int peer, const std::string& reason, int delays) {
    if (!listener || delays == 0) {
      if (!connections_.contains(peer) && routes_.erase(peer) > 0) options_.on_lost(peer, reason);
      return;
    }
    auto timer =
        std::make_shared<asio::steady_timer>(io_, Deadline(timeouts::kPeerLostDelay).end());
    timer->async_wait([self = shared_from_this(), timer, peer, reason, delays](std::error_code) {
      const bool waits_again = self->listener && self->listener->has_unauthenticated();
      if (self->is_running) self->report_loss(peer, reason, waits_again ? delays - 1 : 0);
    });
  }

  asio::io_context& io_;
  Token token_;
  int rank_;
  Options options_;
  // By peer. Two ranks that connect to each other at once have two connections.
  Connections connections_;
  // The first connection with each peer. All frames to the peer take it, which keeps their order.
  std::map<int, std::shared_ptr<Connection>> routes_;
  bool is_draining_ = false;
};

Service::Service(const Token& token, int rank, const std::optional<Address>& host, Port port)
    : endpoint_(Endpoint::of_process()),
      state_(std::make_shared<State>(endpoint_->io(), token, rank)) {
  const Endpoint::Pause pause(*endpoint_);
  if (host) state_->listener = endpoint_->listen(*host, port, *state_);
}

Address Service::address() const { return state_->listener->address(); }

void Service::start(Options options) {
  endpoint_->retain_thread();
  const Endpoint::Pause pause(*endpoint_);
  state_->is_running = true;
  state_->start(std::move(options));
}

void Service::stop_listening() {
  const Endpoint::Pause pause(*endpoint_);
  if (const auto listener = std::exchange(state_->listener, nullptr)) listener->remove(*state_);
}

void Service::connect(int peer) {
  state_->post([peer](State& state) { state.route_to(peer); });
}

void Service::send(int peer, Frame frame, std::function<void()> on_sent) {
  state_->pending.add(1);
  state_->post([peer, frame = std::move(frame), on_sent = std::move(on_sent)](State& s) mutable {
    s.send(peer, std::move(frame), std::move(on_sent));
  });
}

void Service::redirect(int peer, const Address& address) {
  state_->post([peer, address](State& state) { state.redirect(peer, address); });
}

void Service::while_paused(const std::function<void()>& work) {
  const Endpoint::Pause pause(*endpoint_);
  work();
}

void Service::flush(double seconds) { state_->pending.wait_for_zero(seconds); }

// Only the draining allocates, so the rest cannot fail.
void Service::close() {
  const bool was_running = state_->is_running;
  despite_errors([&] {
    if (!was_running) return;
    state_->pending.add(1);
    state_->post([](State& state) { state.begin_draining(); });
    state_->pending.wait_for_zero(timeouts::kCloseLinger);
  });
  stop_listening();
  {
    const Endpoint::Pause pause(*endpoint_);
    state_->is_running = false;
    state_->disconnect();
  }
  if (was_running) endpoint_->release_thread();
}

}  // namespace shardwise::net
