// An NCCL communicator that cannot hang its caller: it is non-blocking, and every wait for it
// watches the peers and the clock.
#pragma once

#include <nccl.h>

#include "comm/transport.hpp"
#include "core/cuda/runtime.hpp"
#include "core/deadline.hpp"

namespace shardwise::nccl {

class Session {
 public:
  // Collective.
  Session(const Membership& membership, HostLink host, int gpu);
  ~Session();

  // Makes the NCCL calls in `issue` as one group, and returns once they are on their stream.
  // `issue` is given the communicator and a function to pass each result to.
  using Note = std::function<void(ncclResult_t)>;
  void launch(const std::function<void(ncclComm_t, const Note&)>& issue);
  // Lets the other ranks see that this one has started another collective.
  void count_collective() { host_.roster->announce(++collectives_); }

  void check();
  // As Transport::patrol.
  void patrol(double seconds);

 private:
  void settle(ncclResult_t result);
  void check_peers(double waited);
  [[noreturn]] void raise(Status status, const std::string& message);
  ncclResult_t state();
  void check_result(ncclResult_t result);
  void abort();

  Membership membership_;
  HostLink host_;
  int gpu_;
  ncclComm_t comm_ = nullptr;
  uint64_t collectives_ = 0;
};

}  // namespace shardwise::nccl
