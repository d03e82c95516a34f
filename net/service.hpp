// The interface of net/: ordered, authenticated frames between the ranks of one group.
//
// A communicator's control plane, an RPC worker, a rendezvous and a supervisor each have a Service.
// All services of a process share its Endpoint, which is one thread and one listening socket, but
// each has its own token and its own connections. So closing one service closes sockets that only
// its peers see, just as the death of the process would.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "net/address.hpp"
#include "net/frame.hpp"
#include "net/token.hpp"

namespace shardwise::net {

class Endpoint;

// The reason that `on_lost` is given if a peer's sockets were simply closed.
constexpr std::string_view kClosed = "died or exited";

// One rank's connections to its group. They are made on first use, and no call waits for a peer.
class Service {
 public:
  struct Options {
    // Where each rank listens. A rank beyond these can connect, but not be connected to.
    std::vector<Address> addresses = {};
    // The longest frame body that a peer may send.
    size_t max_body = 0;
    // The group's timeout. A peer whose machine is silent for a little longer is lost.
    double timeout = 0;
    // For peers that may come back as new processes: frames take a peer's latest connection. Only
    // one of two such peers may connect to the other, or their frames would lose their order.
    bool follows_latest = false;

    // The callbacks of all services run one at a time, so none may block, or open, start or close a
    // service. If `on_frame` or `on_connected` throws, the connection is dropped.
    std::function<void(int peer, Frame frame)> on_frame;
    // Runs when a peer's last connection has ended, after all its frames. `reason` can follow
    // "rank 2". Sending to the peer again would try a new connection.
    std::function<void(int peer, const std::string& reason)> on_lost;
    std::function<void(int peer)> on_connected = [](int /*peer*/) {};
    // Runs before `on_lost` if the peer itself has closed the connection, as its death does. A
    // broken network never does that.
    std::function<void(int peer)> on_closed = [](int /*peer*/) {};
  };

  // Whether a fixed port may be one at which another service of this process listens.
  enum class Port : uint8_t { kOwn, kShared };

  // Listens at `host`, if there is one. Peers that connect before `start` are kept waiting. A
  // service that has not started needs no thread, so the process may still fork.
  Service(const Token& token, int rank, const std::optional<Address>& host, Port port = Port::kOwn);
  ~Service() {
    despite_errors([this] { close(); });
  }
  Service(const Service&) = delete;

  // Where peers reach this service, for as long as it listens.
  Address address() const;
  void start(Options options);
  void stop_listening();

  // Any thread may connect, send and flush. Frames to one peer, which may be this rank, arrive in
  // order. `on_sent` runs once the frame would outlive this process, or can no longer be sent.
  void connect(int peer);
  void send(int peer, Frame frame, std::function<void()> on_sent = nullptr);
  // Gives a peer a new address, and drops the connections to its old one.
  void redirect(int peer, const Address& address);
  // Waits until the frames so far have been sent, or `seconds` have passed.
  void flush(double seconds);

  // Runs `work` while the network thread is between two handlers, and so holds no lock.
  void while_paused(const std::function<void()>& work);

  // Gives the peers a moment to read what was sent, and disconnects. No callback runs afterwards.
  void close();

 private:
  class State;

  std::shared_ptr<Endpoint> endpoint_;
  std::shared_ptr<State> state_;
};

}  // namespace shardwise::net
