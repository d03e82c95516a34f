// Turns a deadlock between two communicators into an error, long before the timeout.
//
// Ranks that make different calls on one communicator get an error at once. But a rank may wait in
// a gather while the peer that it needs waits for it in a barrier of another communicator. So while
// a watched call is stuck, a thread asks the next rank how far its communicators have come. If the
// ranks are split in that way, then some rank that is stuck has a next one that waits elsewhere.
#pragma once

#include "comm/reads/peer_memory.hpp"

namespace shardwise::reads {

class DeadlockWatch {
 public:
  // Watches the calls whose labels start with `prefix`.
  DeadlockWatch(PeerMemory& memory, std::string prefix);
  ~DeadlockWatch();

 private:
  void run_thread();
  // Returns a communicator in which the next rank waits for this one, if it has yet to reach `own`.
  std::optional<uint64_t> find_other_wait(const CallProgress::Count& own);

  PeerMemory& memory_;
  int next_rank_;
  std::string prefix_;
  std::mutex mutex_;
  std::condition_variable stopped_;
  bool is_stopping_ = false;
  std::thread thread_;
};

}  // namespace shardwise::reads
