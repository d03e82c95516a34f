// One socket of a Network. Only the network's thread touches it.
#pragma once

#include <netinet/tcp.h>

#include <asio/generic/stream_protocol.hpp>
#include <asio/steady_timer.hpp>
#include <asio/write.hpp>
#include <deque>

#include "core/host/fork.hpp"
#include "net/handshake.hpp"
#include "net/network.hpp"

namespace shardwise::net {

using Protocol = asio::generic::stream_protocol;

class Connection : public std::enable_shared_from_this<Connection> {
 public:
  class Owner {
   public:
    // Both ends have proved the token.
    virtual void on_greeted(Connection& connection) = 0;
    virtual void on_frame(Connection& connection, Frame frame) = 0;
    virtual void on_end(Connection& connection, const std::string& how) = 0;

   protected:
    ~Owner() = default;
  };

  Connection(Owner& owner, Protocol::socket socket, const Handshake& handshake, size_t max_body,
             double patience)
      : owner_(owner),
        socket_(std::move(socket)),
        timer_(socket_.get_executor()),
        handshake_(handshake),
        max_body_(max_body),
        patience_(patience) {}

  // The rank at the other end, or -1 while that has yet to say.
  int peer() const { return handshake_.peer(); }

  // For a socket that was accepted. The caller has `seconds` to say who it is.
  void answer(int seconds) {
    adopt();
    timer_.expires_after(std::chrono::seconds(seconds));
    timer_.async_wait([self = shared_from_this()](std::error_code cancelled) {
      if (!cancelled && !self->handshake_.is_done()) self->end({});
    });
    write_first(handshake_.challenge());
    read();
  }

  void call(const Address& address) {
    where_ = address.describe();
    std::error_code error;
    socket_.open(Protocol(address.family(), 0), error);
    if (error) return end_for(error);
    adopt();
    socket_.async_connect(Protocol::endpoint(address.data(), address.size()),
                          [self = shared_from_this()](std::error_code failed) {
                            failed ? self->end_for(failed) : self->read();
                          });
  }

  void write(std::string head, std::string body = {}, std::function<void()> sent = nullptr) {
    queue_.push_back({std::move(head), std::move(body), std::move(sent)});
    write_next();
  }

  // Tells the other end, after the queue, that nothing more will come. It then closes.
  void finish() {
    is_finishing_ = true;
    write_next();
  }

  void end(const std::string& how) {
    if (std::exchange(has_ended_, true)) return;
    const std::shared_ptr<Connection> self = shared_from_this();
    if (socket_.is_open()) unlist(socket_.native_handle());
    std::error_code ignored;
    socket_.close(ignored);
    timer_.cancel();
    write_next();
    owner_.on_end(*this, how);
  }

 private:
  struct Outgoing {
    std::string head;
    std::string body;
    std::function<void()> sent;
  };

  // On a local socket the options of TCP fail, and are not needed.
  void adopt() {
    const int fd = socket_.native_handle();
    close_in_children(fd);
    const auto set = [fd](int level, int name, int value) {
      setsockopt(fd, level, name, &value, sizeof value);
    };
    const int seconds = static_cast<int>(std::min(patience_, 1e6));
    set(IPPROTO_TCP, TCP_NODELAY, 1);
    set(SOL_SOCKET, SO_KEEPALIVE, 1);
    set(IPPROTO_TCP, TCP_KEEPIDLE, std::clamp(seconds / 4, 1, 60));
    set(IPPROTO_TCP, TCP_KEEPINTVL, std::clamp(seconds / 4, 1, 60));
    set(IPPROTO_TCP, TCP_USER_TIMEOUT, seconds * 1000);
  }

  // A caller sends nothing until it has answered the challenge.
  void write_first(Frame frame) {
    std::string header = header_of(frame);
    queue_.insert(may_write_ ? queue_.end() : queue_.begin(),
                  {std::move(header), std::move(frame.body), nullptr});
    may_write_ = true;
    write_next();
  }

  void receive(Frame frame) {
    if (handshake_.is_done() && frame.type != 0) return owner_.on_frame(*this, std::move(frame));
    if (std::optional<Frame> answer = handshake_.take(frame)) write_first(std::move(*answer));
    if (!handshake_.is_done()) return;
    parser_.set_max_body(max_body_);
    owner_.on_greeted(*this);
  }

  void end_for(std::error_code error) {
    const bool closed = error == asio::error::eof || error == asio::error::connection_reset ||
                        error == asio::error::connection_refused;
    end(closed ? std::string(kClosed)
               : cat("cannot be reached", where_.empty() ? "" : " at ", where_, " (",
                     error.message(), ")"));
  }

  void read() {
    const std::span<char> room = parser_.room();
    socket_.async_read_some(asio::buffer(room.data(), room.size()),
                            [self = shared_from_this()](std::error_code error, size_t bytes) {
                              error ? self->end_for(error) : self->take(bytes);
                            });
  }

  void take(size_t bytes) {
    if (has_ended_) return;
    try {
      if (auto frame = parser_.advance(bytes)) receive(std::move(*frame));
      read();
    } catch (const std::exception& error) {
      end(cat("sent a message that was refused (", error.what(), ")"));
    }
  }

  void write_next() {
    if (is_writing_) return;
    while (has_ended_ && !queue_.empty()) pop();
    if (has_ended_ || !may_write_) return;
    if (queue_.empty()) {
      std::error_code ignored;
      if (is_finishing_) socket_.shutdown(Protocol::socket::shutdown_send, ignored);
      return;
    }
    is_writing_ = true;
    const Outgoing& next = queue_.front();
    const std::array parts = {asio::buffer(next.head), asio::buffer(next.body)};
    // After a failed write the read ends the connection, once it has taken what did arrive.
    asio::async_write(
        socket_, parts,
        [](std::error_code error, size_t /*bytes*/) { return error ? 0 : SIZE_MAX; },
        [self = shared_from_this()](std::error_code /*error*/, size_t /*bytes*/) {
          self->is_writing_ = false;
          self->pop();
          self->write_next();
        });
  }

  void pop() {
    const std::function<void()> sent = std::move(queue_.front().sent);
    queue_.pop_front();
    if (sent) sent();
  }

  Owner& owner_;
  Protocol::socket socket_;
  asio::steady_timer timer_;
  Handshake handshake_;
  FrameParser parser_{Handshake::kMaxBytes};
  size_t max_body_;
  double patience_;
  std::string where_;
  std::deque<Outgoing> queue_;
  bool may_write_ = false;
  bool is_writing_ = false;
  bool is_finishing_ = false;
  bool has_ended_ = false;
};

}  // namespace shardwise::net
