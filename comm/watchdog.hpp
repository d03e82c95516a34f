// Makes a transport that is blind to its peers, as those of GPUs are, give up instead of hanging.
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
  ~Watchdog() { stop(); }
  // Ends its thread.
  void stop();

  // Before a call is launched. With SHARDWISE_CHECK_CALLS they wait for the peers' hosts.
  void compare(const std::string& call);
  void compare(Exchange exchange);
  // Waits for the comparisons so far. Each minds the deadline itself.
  void finish_comparisons();

  struct Call {
    std::string name;
    // Empty for all.
    std::vector<int> peers;
  };
  // `launch` puts the call on `stream`. If that is captured, each replay is watched.
  void watch(Call call, Stream stream, const std::function<void()>& launch);

 private:
  struct Launch {
    Call call;
    std::unique_ptr<Event> end;
    Stopwatch age;
  };
  // What a graph writes to the host before and after each call.
  struct Position {
    // Counts from 1 in captured_; 0 between calls.
    uint32_t call;
    // Cleared by the thread.
    uint32_t has_moved;
  };

  void mark(uint32_t call, Stream stream);
  void mind(const Call& call, double waited, PeerWatch& watch);
  void patrol_graphs();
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
  std::deque<Call> captured_;
  Memory position_;
  // Calls nest, in windows.
  uint32_t being_captured_ = 0;

  // The thread's own.
  PeerWatch vigil_;
  Stopwatch since_progress_;
  PeerWatch graph_vigil_;
  Stopwatch since_graph_moved_;
  std::thread thread_;
};

}  // namespace shardwise
