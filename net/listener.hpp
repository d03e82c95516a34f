// A listening socket that several services share.
#pragma once

#include <asio/basic_socket_acceptor.hpp>
#include <asio/ip/v6_only.hpp>

#include "net/connection.hpp"

namespace shardwise::net {

// Accepts connections and challenges them. The response goes to each client in turn, and the one
// whose token it proves takes the connection. Like a connection, a listener is used only on the
// network thread or under an Endpoint::Pause.
class Listener final : public std::enable_shared_from_this<Listener>, public Connection::Owner {
 public:
  class Client : public Connection::Owner {
   public:
    // Takes `connection` over and returns true, if `response` proves this client's token.
    virtual bool claim(Connection& connection, const Frame& response) = 0;

   protected:
    ~Client() = default;
  };

  Listener(asio::io_context& io, const Address& host) : acceptor_(io), retry_(io) {
    const Protocol::endpoint wanted(host.data(), host.size());
    try {
      acceptor_.open(wanted.protocol());
      acceptor_.set_option(asio::socket_base::reuse_address(true));
      if (host.family() == AF_INET6) acceptor_.set_option(asio::ip::v6_only(false));
      acceptor_.bind(wanted);
      acceptor_.listen();
    } catch (const std::system_error& error) {
      fail(Status::kUnavailable, "cannot listen on ", host.describe(), ": ",
           error.code().message());
    }
    const Protocol::endpoint bound = acceptor_.local_endpoint();
    address_ = {bound.data(), static_cast<socklen_t>(bound.size())};
    close_in_children(acceptor_.native_handle());
  }
  ~Listener() { close_socket(acceptor_); }

  const Address& address() const { return address_; }
  bool is_open() const { return acceptor_.is_open(); }
  bool has_unauthenticated() const { return !unauthenticated_.empty(); }

  void add(Client& client) { clients_.push_back(&client); }
  // Removes a client. Removing the last one closes the socket.
  void remove(Client& client) {
    std::erase(clients_, &client);
    if (!clients_.empty()) return;
    close_socket(acceptor_);
    while (has_unauthenticated()) unauthenticated_.back()->end({});
  }

  // Begins to accept, unless it has already. Until then callers wait in the kernel's backlog.
  void start_accepting() {
    if (is_accepting_ || !is_open()) return;
    acceptor_.async_accept([self = shared_from_this()](std::error_code error, auto socket) {
      self->on_accepted(error, std::move(socket));
    });
    is_accepting_ = true;
  }

 private:
  // A bound on the descriptors that callers without a token can hold. The oldest is dropped.
  static constexpr size_t kMaxUnauthenticated = 256;

  void on_accepted(std::error_code error, Protocol::socket socket) {
    is_accepting_ = false;
    if (!is_open()) return;
    if (unauthenticated_.size() >= kMaxUnauthenticated) unauthenticated_.front()->end({});
    if (error) {  // The process is out of descriptors, for now.
      retry_.expires_at(Deadline(timeouts::kAcceptRetry).end());
      retry_.async_wait([self = shared_from_this()](std::error_code) { self->start_accepting(); });
      return;
    }
    start_accepting();  // First, so that a failed allocation loses only this connection.
    unauthenticated_.push_back(
        std::make_shared<Connection>(*this, std::move(socket), Handshake::of_callee()));
    unauthenticated_.back()->challenge();
  }

  void on_frame(Connection& connection, Frame response) override {
    std::erase(unauthenticated_, connection.shared_from_this());
    const auto claims = [&](Client* client) { return client->claim(connection, response); };
    if (std::ranges::none_of(clients_, claims)) connection.end({});
  }

  void on_end(Connection& connection, const std::string& /*reason*/) override {
    std::erase(unauthenticated_, connection.shared_from_this());
  }

  asio::basic_socket_acceptor<Protocol> acceptor_;
  asio::steady_timer retry_;
  Address address_;
  std::vector<Client*> clients_;
  std::vector<std::shared_ptr<Connection>> unauthenticated_;
  bool is_accepting_ = false;
};

}  // namespace shardwise::net
