// One connected socket: its handshake, the frames that it reads, and its queue of frames to write.
#pragma once

#include <netinet/tcp.h>

#include <asio/generic/stream_protocol.hpp>
#include <asio/steady_timer.hpp>
#include <asio/write.hpp>
#include <deque>

#include "core/deadline.hpp"
#include "core/host/fork.hpp"
#include "core/timeouts.hpp"
#include "net/handshake.hpp"
#include "net/service.hpp"

namespace shardwise::net {

using Protocol = asio::generic::stream_protocol;

// Closes a socket that was given to close_in_children, unless it is closed already.
template <class Socket>
void close_socket(Socket& socket) {
  if (socket.is_open()) stop_closing_in_children(socket.native_handle());
  std::error_code ignored;
  socket.close(ignored);
}

// The caller's end goes through `connect`. The callee's end goes through `challenge`, while its
// listener owns it, and then through `authenticate` and `admit`, which its service calls. Either is
// used only on the network thread or under an Endpoint::Pause.
class Connection : public std::enable_shared_from_this<Connection> {
 public:
  // Receives a connection's events. None follows `on_end`.
  class Owner {
   public:
    // Runs when the other end has proved the token, and frames can flow.
    virtual void on_connected(Connection& /*connection*/) {}
    virtual void on_frame(Connection& connection, Frame frame) = 0;
    virtual void on_end(Connection& connection, const std::string& reason) = 0;

   protected:
    ~Owner() = default;
  };

  Connection(Owner& owner, Protocol::socket socket, const Handshake& handshake)
      : owner_(&owner),
        socket_(std::move(socket)),
        timer_(socket_.get_executor()),
        handshake_(handshake) {}

  int peer() const { return handshake_.peer(); }
  // Whether the other end has closed it in good order, after the handshake.
  bool is_closed_by_peer() const { return is_closed_by_peer_; }

  void connect(const Service::Options& options) {
    const Address& address = options.addresses[peer()];
    at_address_ = cat(" at ", address.describe());
    std::error_code error;
    socket_.open(Protocol(address.family(), 0), error);
    if (error) return end_with(error);
    close_in_children(socket_.native_handle());
    configure(options);
    socket_.async_connect(Protocol::endpoint(address.data(), address.size()),
                          [self = shared_from_this()](std::error_code failure) {
                            if (failure) return self->end_with(failure);
                            self->read();
                          });
  }

  // Sends the challenge. The owner gets the response as a frame, and reading then stops.
  void challenge() {
    close_in_children(socket_.native_handle());
    timer_.expires_at(Deadline(timeouts::kHandshake).end());
    timer_.async_wait([self = shared_from_this()](std::error_code cancelled) {
      if (!cancelled && !self->handshake_.is_done()) self->end({});
    });
    write_handshake(handshake_.challenge());
    read();
  }

  // Passes the connection to `owner` and returns true, if `response` proves `token` to `rank`.
  bool authenticate(const Frame& response, const Token& token, int rank, Owner& owner) {
    if (!handshake_.accept(response, token, rank)) return false;
    owner_ = &owner;
    return true;
  }

  // Completes the handshake of an authenticated connection, and resumes reading.
  void admit(const Service::Options& options) {
    end_on_error([&] {
      configure(options);
      write_handshake(handshake_.proof());
      open_for_frames();
      read();
    });
  }

  // Queues a frame. `on_sent` runs when it has been written, or when the connection has ended.
  void write(Frame frame, std::function<void()> on_sent) {
    queue_.emplace_back(std::move(frame), std::move(on_sent));
    write_next();
  }

  // Tells the other end, after the queue, that nothing more will come. That end then closes.
  void finish() {
    is_finishing_ = true;
    write_next();
  }

  // Closes the socket at once, and tells the owner.
  void end(const std::string& reason) {
    if (std::exchange(has_ended_, true)) return;
    const std::shared_ptr<Connection> self = shared_from_this();
    close_socket(socket_);
    timer_.cancel();
    write_next();
    owner_->on_end(*this, reason);
  }

 private:
  using Outgoing = std::pair<Frame, std::function<void()>>;

  // Applies the service's limits. On a local socket TCP's options fail, and are not needed.
  void configure(const Service::Options& options) {
    max_body_ = options.max_body;
    const auto set = [fd = socket_.native_handle()](int level, int name, int value) {
      setsockopt(fd, level, name, &value, sizeof value);
    };
    const int seconds = static_cast<int>(std::min(options.timeout + timeouts::kSocketExtra, 1e6));
    const int interval = std::clamp(seconds / timeouts::kKeepAliveProbes,
                                    timeouts::kKeepAliveShortest, timeouts::kKeepAliveLongest);
    set(IPPROTO_TCP, TCP_NODELAY, 1);
    set(SOL_SOCKET, SO_KEEPALIVE, 1);
    set(IPPROTO_TCP, TCP_KEEPIDLE, interval);
    set(IPPROTO_TCP, TCP_KEEPINTVL, interval);
    set(IPPROTO_TCP, TCP_USER_TIMEOUT, seconds * 1000);
  }

  // Queues a frame of the handshake. A caller's goes before the frames that have waited for it.
  void write_handshake(Frame frame) {
    queue_.emplace(may_write_ ? queue_.end() : queue_.begin(), std::move(frame), nullptr);
    may_write_ = true;
    write_next();
  }

  void open_for_frames() {
    parser_.set_max_body(max_body_);
    owner_->on_connected(*this);
  }

  void end_with(std::error_code error) {
    is_closed_by_peer_ = error == asio::error::eof && handshake_.is_done();
    const bool is_closed = error == asio::error::eof || error == asio::error::connection_reset ||
                           error == asio::error::connection_refused;
    end(is_closed ? cat(kClosed)
                  : cat("cannot be reached", at_address_, " (", error.message(), ")"));
  }

  template <class Step>
  void end_on_error(const Step& step) {
    try {
      if (!has_ended_) step();
    } catch (const std::exception& error) {
      end(cat("sent a message that was refused (", error.what(), ")"));
    }
  }

  void read() {
    const std::span<char> room = parser_.room();
    socket_.async_read_some(asio::buffer(room.data(), room.size()),
                            [self = shared_from_this()](std::error_code error, size_t bytes) {
                              if (error) return self->end_with(error);
                              self->end_on_error([&] { self->on_read(bytes); });
                            });
  }

  void on_read(size_t bytes) {
    std::optional<Frame> frame = parser_.advance(bytes);
    if (!frame) return read();
    require((frame->type == Handshake::kFrameType) != handshake_.is_done(), "it is out of turn");
    if (handshake_.is_done()) {
      owner_->on_frame(*this, std::move(*frame));
    } else if (!handshake_.is_caller()) {
      return owner_->on_frame(*this, std::move(*frame));  // `admit` resumes the reading.
    } else if (std::optional<Frame> response = handshake_.take(*frame)) {
      write_handshake(std::move(*response));
    } else {
      open_for_frames();
    }
    read();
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
    const Frame& frame = queue_.front().first;
    header_ = header_of(frame);
    const std::array parts = {asio::buffer(std::as_const(header_)), asio::buffer(frame.body)};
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
    const std::function<void()> on_sent = std::move(queue_.front().second);
    queue_.pop_front();
    if (on_sent) on_sent();
  }

  Owner* owner_;
  Protocol::socket socket_;
  asio::steady_timer timer_;
  Handshake handshake_;
  FrameParser parser_{Handshake::kMaxBytes};
  size_t max_body_ = 0;
  // Names the callee's address in a caller's errors.
  std::string at_address_;
  std::deque<Outgoing> queue_;
  // The header of the frame that is being written.
  std::string header_;
  // False until this end's first frame of the handshake is in the queue.
  bool may_write_ = false;
  bool is_writing_ = false;
  bool is_finishing_ = false;
  bool has_ended_ = false;
  bool is_closed_by_peer_ = false;
};

}  // namespace shardwise::net
