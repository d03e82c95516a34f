// Frames between the ranks of a job, over sockets that are connected on first use. A thread of its
// own does all the I/O, so no call waits for a peer.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "net/address.hpp"
#include "net/frame.hpp"
#include "net/token.hpp"

namespace shardwise::net {

// What `lost` is told if a peer's sockets were simply closed.
constexpr std::string_view kClosed = "died or exited";

class Network {
 public:
  struct Plan {
    int rank = 0;
    // Of each rank. A rank beyond these can connect, but not be connected to.
    std::vector<Address> addresses;
    Token token;
    size_t max_body = 0;
    // After so many seconds without a sign of a peer's machine, the peer is lost.
    double patience = 0;

    // These run on the network's thread. If `received` throws, the connection is dropped.
    std::function<void(int peer, Frame frame)> received;
    // Its last connection has ended, after all its frames. `how` can follow "rank 2". Sending to it
    // again would try a new connection.
    std::function<void(int peer, const std::string& how)> lost;
    std::function<void(int peer)> connected = [](int /*peer*/) {};
  };

  // Listens, if it is given an address. Callers wait in the backlog until `start`.
  explicit Network(const std::optional<Address>& address);
  ~Network();

  Address address() const;
  void start(Plan plan);
  void stop_listening();

  // Any thread may call these. Frames to one peer, which may be this rank, arrive in order. `sent`
  // runs once the frame would outlive this process, or can no longer be sent.
  void connect(int peer);
  void send(int peer, Frame frame, std::function<void()> sent = nullptr);
  // Waits until the frames so far have been sent, or `seconds` have passed.
  void flush(double seconds);

  // Gives the peers a moment to read what was sent. No function of the plan runs afterwards.
  void close();

 private:
  class Loop;
  std::unique_ptr<Loop> loop_;
};

}  // namespace shardwise::net
