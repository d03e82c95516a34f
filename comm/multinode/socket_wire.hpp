// A wire over the control plane's own sockets, for jobs with no other wire. A send is done when the
// receiver has acknowledged it, so a rank holds one message at most for each peer and channel.
#pragma once

#include <condition_variable>
#include <mutex>

#include "comm/multinode/topology.hpp"

namespace shardwise::multinode {

// The frames of a control plane. The first two are this wire's.
enum FrameType : uint8_t { kData = 1, kAck, kFailure, kGoodbye, kStatusRequest, kStatusReply };

class SocketWire final : public Wire {
 public:
  explicit SocketWire(net::Service& service) : service_(service) {}

  // Takes a kData or kAck frame, on the network thread.
  void deliver(int peer, net::Frame frame);

  const char* name() const override { return "tcp"; }
  bool allows_shorter_sends() const override { return true; }
  void* start(const Message& message) override;
  bool test(void* request) override;
  bool abandon(void* /*request*/) noexcept override { return true; }
  void pause(double idle) override;

 private:
  // The state of one direction of one channel with one peer. Its address serves as the request.
  struct Slot {
    Message message{};
    std::optional<std::string> arrived;
    bool is_done = false;
  };

  void update(const std::function<void()>& change);

  net::Service& service_;
  std::mutex mutex_;
  std::condition_variable changed_;
  bool has_changed_ = false;
  // By peer, channel, and whether the slot is for sends.
  std::map<std::tuple<int, int, bool>, Slot> slots_;
};

}  // namespace shardwise::multinode
