// How far each communicator of the process has come, for threads that look for a deadlock between
// communicators.
#pragma once

#include <atomic>
#include <mutex>

#include "comm/health.hpp"

namespace shardwise {

class CallProgress {
 public:
  struct Count {
    // The same number for one communicator on all its ranks.
    uint64_t communicator;
    // How many collectives the rank has begun, and whether the last is still running.
    uint64_t begun;
    bool is_running;
    bool is_an_engines;
  };

  // Lists the communicator for as long as this object lives.
  CallProgress(const Membership& membership, HealthMonitor& health);
  ~CallProgress();
  CallProgress(const CallProgress&) = delete;

  // These enclose each collective on the host. One thread at a time calls them.
  void begin(const std::string& label) {
    if (is_an_engines_) set_label(label);
    advance();
  }
  void end() { advance(); }

  Count count() const;
  // The label of an engine's latest collective.
  std::string label() const;

  static std::vector<Count> of_process();
  // Fails all ranks of a communicator, if it is still there.
  static void fail(uint64_t communicator, Status status, const std::string& message);

 private:
  void advance() {
    edges_.store(edges_.load(std::memory_order_relaxed) + 1, std::memory_order_relaxed);
  }
  void set_label(const std::string& label);

  uint64_t communicator_;
  bool is_an_engines_;
  HealthMonitor& health_;
  // Counts beginnings and ends, so it is odd during a call.
  std::atomic<uint64_t> edges_ = 0;
  mutable std::mutex mutex_;
  std::string label_;
};

}  // namespace shardwise
