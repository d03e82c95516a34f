// Turns a hang of a GPU transport into an error. A GPU kernel that waits for a peer cannot tell
// whether that peer is slow, dead or in another call, so the hosts find out for it:
//
//   - Each call is also made, with no data, on the host transport. That compares it between the
//     ranks. It runs on a host stream, so it holds up neither the caller nor the GPU.
//   - An event is recorded after each call. A thread polls the oldest unfinished one, and checks
//     that its peers are alive and that its timeout has not passed.
//   - A replayed graph records no such event. Instead it writes the number of each call to pinned
//     memory before the call, and 0 after it. The thread times a number that does not change.
//
// When any of these finds a failure, the thread fails all ranks and aborts the GPU transport, which
// ends its kernels. A call costs one host barrier and one event.
#pragma once

#include <condition_variable>
#include <deque>

#include "comm/host_transport.hpp"

namespace shardwise {

class Watchdog {
 public:
  Watchdog(const Membership& membership, HostTransport& host, Transport& watched, Device& device);
  ~Watchdog() { stop(); }
  // Ends the watchdog's thread.
  void stop();

  // Compares a call between the ranks, before it is launched. With SHARDWISE_CHECK_CALLS this waits
  // for the peers' hosts, and otherwise it only queues the comparison.
  void compare(const std::string& call);
  void compare(const Collective& call) { compare(call.name()); }
  void compare(Exchange exchange);
  // Waits for the queued comparisons, each of which has its own deadline.
  void finish_comparisons();

  struct Call {
    std::string name;
    // The ranks that the call needs. Empty means all.
    std::vector<int> peers = {};
  };
  // Runs `launch`, which queues the call on `stream`, and watches the call until it ends. If the
  // stream is being captured, each replay of the graph is watched.
  void watch(Call call, Stream stream, const std::function<void()>& launch);

 private:
  struct Launch {
    Call call;
    std::unique_ptr<Event> end;
    Stopwatch age;
  };
  // What a graph writes to the host before and after each call.
  struct GraphPosition {
    // The running call's index in captured_ plus 1, or 0 between calls.
    uint32_t call;
    // Set by each write, and cleared by the thread.
    uint32_t has_moved;
  };

  void write_position(uint32_t call, Stream stream);
  void check_call(const Call& call, double waited, PeerWatch& watch);
  void check_graphs();
  Stream comparison_stream();
  void run_thread();
  void check_launches();

  int rank_;
  std::vector<int> all_ranks_;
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
  // The number of the call that is being captured. Calls nest inside windows.
  uint32_t being_captured_ = 0;

  // Only the watchdog's thread uses these.
  PeerWatch launch_watch_;
  Stopwatch since_progress_;
  PeerWatch graph_watch_;
  Stopwatch since_graph_moved_;
  std::thread thread_;
};

}  // namespace shardwise
