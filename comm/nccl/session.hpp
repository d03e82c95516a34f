// An NCCL communicator that cannot hang its caller: it is non-blocking, and every wait for it
// watches the peers and the clock. Another thread may check or abort it.
#pragma once

#include <nccl.h>

#include <mutex>

#include "comm/transport.hpp"
#include "core/cuda/runtime.hpp"
#include "core/deadline.hpp"

namespace shardwise::nccl {

class Session {
 public:
  // Collective.
  Session(const Membership& membership, const HostLink& host, int gpu);
  ~Session();

  // Makes the NCCL calls in `issue` as one group, and returns once they are on their stream.
  // `issue` is given the communicator and a function to pass each result to.
  using Note = std::function<void(ncclResult_t)>;
  void launch(Stream stream, const std::function<void(ncclComm_t, const Note&)>& issue);

  void check();
  void abort();

 private:
  void settle(ncclResult_t result);
  ncclResult_t state();
  void end(ncclResult_t (*how)(ncclComm_t));
  void check_result(ncclResult_t result);

  int rank_;
  int size_;
  Roster& roster_;
  int gpu_;
  // Aborting is safe only while no other thread is inside NCCL.
  std::mutex mutex_;
  // Null once it is aborted, which only follows a failure of the roster.
  ncclComm_t comm_ = nullptr;
  bool was_captured_ = false;
};

}  // namespace shardwise::nccl
