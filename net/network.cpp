#include "net/network.hpp"

#include <asio/basic_socket_acceptor.hpp>
#include <asio/io_context.hpp>
#include <asio/ip/v6_only.hpp>
#include <asio/post.hpp>
#include <condition_variable>
#include <map>
#include <thread>

#include "core/deadline.hpp"
#include "net/connection.hpp"

namespace shardwise::net {
namespace {

// Bounds on what callers without the token can hold.
constexpr int kGreetingSeconds = 10;
constexpr size_t kMaxStrangers = 256;
constexpr std::chrono::milliseconds kSettling(50);
constexpr int kMaxSettlings = 10;
constexpr double kLingerSeconds = 0.25;
// So that a wait's own deadline comes first, with its better explanation.
constexpr double kExtraPatience = 5;

}  // namespace

class Network::Loop final : Connection::Owner {
 public:
  explicit Loop(const std::optional<Address>& address) {
    if (!address) return;
    const Protocol::endpoint endpoint(address->data(), address->size());
    try {
      acceptor_.open(endpoint.protocol());
      acceptor_.set_option(asio::socket_base::reuse_address(true));
      if (address->family() == AF_INET6) acceptor_.set_option(asio::ip::v6_only(false));
      acceptor_.bind(endpoint);
      acceptor_.listen();
    } catch (const std::system_error& error) {
      fail(Status::kUnavailable, "cannot listen on ", address->describe(), ": ",
           error.code().message());
    }
    const Protocol::endpoint bound = acceptor_.local_endpoint();
    address_ = {bound.data(), static_cast<socklen_t>(bound.size())};
    close_in_children(acceptor_.native_handle());
  }

  const Address& address() const { return address_; }

  void start(Plan plan) {
    plan_ = std::move(plan);
    if (acceptor_.is_open()) accept();
    thread_ = std::thread([this] {
      for (const auto work = asio::make_work_guard(io_); !io_.stopped();) {
        try {
          io_.run();
        } catch (const std::exception&) {
          // Out of memory. Whoever waits for what was dropped has a deadline.
        }
      }
    });
  }

  template <class Work>
  void post(Work work) {
    asio::post(io_, std::move(work));
  }

  void stop_listening() {
    if (acceptor_.is_open()) unlist(acceptor_.native_handle());
    std::error_code ignored;
    acceptor_.close(ignored);
  }

  void connect(int peer) {
    if (peer != plan_.rank) route_to(peer);
  }

  void send(int peer, Frame frame, std::function<void()> sent) {
    count(unsent_, 1);
    post([this, peer, frame = std::move(frame), sent = std::move(sent)]() mutable {
      const auto done = [this, sent] {
        if (sent) sent();
        count(unsent_, -1);
      };
      if (peer == plan_.rank) return done(), plan_.received(peer, std::move(frame));
      const std::shared_ptr<Connection> connection = route_to(peer);
      if (connection == nullptr) return done();
      std::string header = header_of(frame);
      connection->write(std::move(header), std::move(frame.body), done);
    });
  }

  void flush(double seconds) { await_zero(unsent_, seconds); }

  void close() {
    if (thread_.joinable()) {
      despite_errors([this] { linger(); });
      io_.stop();
      thread_.join();
    }
    stop_listening();
    plan_.lost = [](int /*peer*/, const std::string& /*how*/) {};
    despite_errors([this] {
      for (const auto& connection : all()) connection->end({});
    });
  }

 private:
  // Two ranks that call each other at once have two connections. Each sends on its first alone.
  struct Peer {
    std::shared_ptr<Connection> route;
    std::vector<std::shared_ptr<Connection>> connections;
  };

  // Gives what is still to be sent a moment.
  void linger() {
    count(open_, 1);
    post([this] {
      is_closing_ = true;
      for (const auto& connection : all()) {
        connection->peer() >= 0 ? connection->finish() : connection->end({});
      }
      count(open_, -1);
    });
    await_zero(open_, kLingerSeconds);
  }

  std::shared_ptr<Connection> make_connection(Protocol::socket socket, const Handshake& handshake) {
    count(open_, 1);
    return std::make_shared<Connection>(static_cast<Owner&>(*this), std::move(socket), handshake,
                                        plan_.max_body, plan_.patience + kExtraPatience);
  }

  void accept() {
    acceptor_.async_accept([this](std::error_code error, Protocol::socket socket) {
      if (!acceptor_.is_open()) return;
      if (strangers_.size() >= kMaxStrangers) strangers_.front()->end({});
      if (error) {  // Out of descriptors, for now.
        retry_.expires_after(std::chrono::milliseconds(50));
        return retry_.async_wait([this](std::error_code /*cancelled*/) { accept(); });
      }
      strangers_.push_back(
          make_connection(std::move(socket), Handshake::of_callee(plan_.token, plan_.rank)));
      strangers_.back()->answer(kGreetingSeconds);
      accept();
    });
  }

  std::shared_ptr<Connection> route_to(int peer) {
    if (const auto known = peers_.find(peer); known != peers_.end()) return known->second.route;
    if (peer < 0 || peer >= std::ssize(plan_.addresses)) return nullptr;
    auto connection =
        make_connection(Protocol::socket(io_), Handshake::of_caller(plan_.token, plan_.rank, peer));
    enlist(connection);
    connection->call(plan_.addresses[peer]);
    return connection;
  }

  void enlist(const std::shared_ptr<Connection>& connection) {
    Peer& entry = peers_[connection->peer()];
    if (entry.connections.empty()) entry.route = connection;
    entry.connections.push_back(connection);
  }

  void on_greeted(Connection& connection) override {
    const std::shared_ptr<Connection> known = connection.shared_from_this();
    if (std::erase(strangers_, known) > 0) {
      enlist(known);
      if (is_closing_) known->finish();
    }
    plan_.connected(known->peer());
  }

  void on_frame(Connection& connection, Frame frame) override {
    plan_.received(connection.peer(), std::move(frame));
  }

  void on_end(Connection& connection, const std::string& how) override {
    const std::shared_ptr<Connection> ended = connection.shared_from_this();
    std::erase(strangers_, ended);
    count(open_, -1);
    if (ended->peer() < 0) return;
    std::erase(peers_[ended->peer()].connections, ended);
    acceptor_.is_open() ? settle(ended->peer(), how, kMaxSettlings) : lose(ended->peer(), how);
  }

  // The peer's last frames may be on a connection of its own that we have yet to accept or read.
  void settle(int peer, const std::string& how, int tries) {
    auto timer = std::make_shared<asio::steady_timer>(io_, kSettling);
    timer->async_wait([this, timer, peer, how, tries](std::error_code /*cancelled*/) {
      tries > 1 && !strangers_.empty() ? settle(peer, how, tries - 1) : lose(peer, how);
    });
  }

  void lose(int peer, const std::string& how) {
    const auto entry = peers_.find(peer);
    if (entry == peers_.end() || !entry->second.connections.empty()) return;
    peers_.erase(entry);
    plan_.lost(peer, how);
  }

  std::vector<std::shared_ptr<Connection>> all() const {
    std::vector<std::shared_ptr<Connection>> found = strangers_;
    for (const auto& [rank, peer] : peers_) {
      found.insert(found.end(), peer.connections.begin(), peer.connections.end());
    }
    return found;
  }

  void count(int& counter, int change) {
    const std::lock_guard lock(mutex_);
    if ((counter += change) == 0) emptied_.notify_all();
  }

  void await_zero(const int& counter, double seconds) {
    std::unique_lock lock(mutex_);
    emptied_.wait_until(lock, Deadline(seconds).end(), [&] { return counter == 0; });
  }

  asio::io_context io_{1};
  asio::basic_socket_acceptor<Protocol> acceptor_{io_};
  asio::steady_timer retry_{io_};
  Address address_;
  Plan plan_;
  std::vector<std::shared_ptr<Connection>> strangers_;
  std::map<int, Peer> peers_;
  bool is_closing_ = false;
  std::thread thread_;

  std::mutex mutex_;
  std::condition_variable emptied_;
  int unsent_ = 0;
  int open_ = 0;
};

Network::Network(const std::optional<Address>& address) : loop_(std::make_unique<Loop>(address)) {}

Network::~Network() { close(); }

Address Network::address() const { return loop_->address(); }

void Network::start(Plan plan) { loop_->start(std::move(plan)); }

void Network::stop_listening() {
  loop_->post([this] { loop_->stop_listening(); });
}

void Network::connect(int peer) {
  loop_->post([this, peer] { loop_->connect(peer); });
}

void Network::send(int peer, Frame frame, std::function<void()> sent) {
  loop_->send(peer, std::move(frame), std::move(sent));
}

void Network::flush(double seconds) { loop_->flush(seconds); }

void Network::close() { loop_->close(); }

}  // namespace shardwise::net
