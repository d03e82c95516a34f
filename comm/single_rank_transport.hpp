// The transport of a communicator with one rank, on any device: every collective is a copy.
#pragma once

#include <atomic>

#include "comm/transport.hpp"

namespace shardwise {

class SingleRankTransport final : public Transport {
 public:
  explicit SingleRankTransport(Device& device) : device_(device) {}

  void run(const Collective& call, Stream stream) override {
    device_.copy(call.recv, call.send, call.bytes(), stream);
  }
  void exchange(const Exchange& /*exchange*/, Stream /*stream*/) override {}
  Memory allocate(size_t bytes) override { return device_.allocate(bytes); }
  bool has_local_windows() const override { return true; }
  PeerBuffers open_sources(Buffer flat, const std::string& /*label*/, Stream /*stream*/) override {
    return {{flat.data}, flat.dtype};
  }
  void close_destinations(Buffer /*flat*/, const std::string& /*label*/,
                          Stream /*stream*/) override {}
  void check() override {
    if (is_aborted_) fail(Status::kPeer, describe_abort(0));
  }
  void abort() override { is_aborted_ = true; }

 private:
  Device& device_;
  std::atomic<bool> is_aborted_ = false;
};

}  // namespace shardwise
