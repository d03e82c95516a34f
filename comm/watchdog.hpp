// Makes a transport that is blind to its peers, as NCCL is, give up instead of hanging.
//
// The hosts compare every call on a stream of their own, which holds up neither the caller nor the
// GPU. A thread watches that, the peers and the clock, and aborts the transport when any fails.
#pragma once

#include <condition_variable>
#include <deque>

#include "comm/host_transport.hpp"

namespace shardwise {

class Watchdog {
 public:
  Watchdog(const Membership& membership, HostTransport& host, Transport& watched, Device& device);
  ~Watchdog();

  // Before a call is launched. With SHARDWISE_CHECK_CALLS they wait for the peers' hosts.
  void compare(const std::string& call);
  void compare(Exchange exchange);
  // Waits for the comparisons so far. Each minds the deadline itself.
  void finish_comparisons();

  // After a call is on `stream`. No `peers` means all.
  void watch(std::string call, std::vector<int> peers, Stream stream);

 private:
  struct Launch {
    std::string call;
    std::vector<int> peers;
    std::unique_ptr<Event> end;
    Stopwatch age;
  };

  Stream comparing();
  void serve();
  void patrol();

  int rank_;
  std::vector<int> everyone_;
  HostTransport& host_;
  Transport& watched_;
  Device& device_;
  bool checks_first_;
  HostStream comparisons_;
  uint64_t compared_ = 0;

  std::mutex mutex_;
  std::condition_variable stopped_;
  bool is_stopping_ = false;
  std::deque<Launch> launches_;
  std::vector<std::unique_ptr<Event>> spare_events_;

  // The thread's own.
  Vigil vigil_;
  Stopwatch since_progress_;
  std::thread thread_;
};

}  // namespace shardwise
