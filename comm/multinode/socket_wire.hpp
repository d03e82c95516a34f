// Messages over the control channel's own sockets, for jobs with no other wire. A send is done when
// its receipt has come, so a rank holds one message at most for each peer and lane.
#pragma once

#include <condition_variable>
#include <mutex>

#include "comm/multinode/topology.hpp"

namespace shardwise::multinode {

// The frames of a control channel.
enum FrameType : uint8_t { kData = 1, kReceipt, kFailure, kGoodbye, kQuestion, kAnswer };

class SocketWire final : public Wire {
 public:
  explicit SocketWire(net::Network& network) : network_(network) {}

  // For kData and kReceipt, on the network's thread.
  void deliver(int peer, net::Frame frame);

  const char* name() const override { return "tcp"; }
  void* start(const Message& message) override;
  bool test(void* request) override;
  bool abandon(void* /*request*/) noexcept override { return true; }
  void pause(double idle) override;

 private:
  // One direction of one lane with one peer, which is also the request.
  struct Slot {
    Message message{};
    std::optional<std::string> arrived;
    bool is_done = false;
  };

  void update(const std::function<void()>& change);

  net::Network& network_;
  std::mutex mutex_;
  std::condition_variable changed_;
  bool has_changed_ = false;
  std::map<std::tuple<int, int, bool>, Slot> slots_;
};

}  // namespace shardwise::multinode
