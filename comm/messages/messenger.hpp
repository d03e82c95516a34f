// All the sends and receives of one rank of a communicator, on any transport.
//
// A caller that waits makes the progress itself, for every open message. While nobody waits, one
// thread does, which starts with the first tagged message. Messages therefore hold up neither each
// other nor the collectives. Any thread may use this class.
#pragma once

#include <condition_variable>
#include <mutex>
#include <thread>

#include "comm/messages/conversation.hpp"

namespace shardwise::messages {

class Messenger {
 public:
  Messenger(int rank, int size, HealthMonitor& health, std::unique_ptr<Link> link)
      : rank_(rank), size_(size), health_(health), link_(std::move(link)) {}

  // Gives the messenger the means to move tagged messages on a GPU, before the first is posted.
  void use_gpu(Device& device, Transport& transport) { lane_.emplace(device, transport); }

  // Posts a tagged message, which then makes progress in the background.
  void post(const RequestPtr& request);
  // Returns whether the requests were done within `seconds`. Throws if one has failed. It still
  // works after `close`.
  bool wait(std::span<const RequestPtr> requests, double seconds);
  // Runs an exchange to its end. If that is a collective, `agree` is called to compare it between
  // the ranks. The offers travel meanwhile, but no receive is posted until it has returned.
  void run(const Exchange& exchange, const std::function<void()>& agree);

  // Ends the tagged messages and the thread. Receives that have no offer are cancelled, and the
  // rest get `seconds` to finish. If they do not, all ranks fail.
  void finish(double seconds);
  // Finishes, and lets go of the communicator. It must be called if a message was ever posted.
  void close();

 private:
  using Lock = std::unique_lock<std::mutex>;
  // The state of one thread's wait.
  struct Waiting {
    Stopwatch idle;
    Deadline deadline{HUGE_VAL};
  };

  Conversation& conversation_with(int peer);
  void add(const RequestPtr& request);
  bool wait(Lock& lock, std::span<const RequestPtr> requests, double seconds);
  void step(Lock& lock, Waiting& waiting);
  bool advance();
  bool has_open() const;
  void check_peers(std::span<const RequestPtr> requests);
  void check_time(std::span<const RequestPtr> requests, double waited);
  std::string describe(std::span<const RequestPtr> requests) const;
  void fail_open_requests();
  void run_thread();

  int rank_;
  int size_;
  HealthMonitor& health_;
  std::unique_ptr<Link> link_;
  std::optional<GpuLane> lane_;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::map<int, Conversation> conversations_;
  // When each peer that has died was first found to be dead.
  std::map<int, Stopwatch> deaths_;
  Deadline next_peer_check_{0};
  // How many callers wait, and how many threads are pausing on the link without the mutex.
  int waiters_ = 0;
  int pausing_ = 0;
  bool is_finishing_ = false;
  bool is_stopping_ = false;
  std::thread thread_;
};

}  // namespace shardwise::messages
