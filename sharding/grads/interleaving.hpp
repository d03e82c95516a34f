// Notices when the caller runs other collectives in the middle of an engine's backward passes.
//
// From stage 2 on the caller's stream waits for an earlier reduction before it reuses a slot.
// That reduction needs every rank. If a peer whose gradients came in another order is meanwhile
// held in some other collective, which this rank has queued behind the wait, neither goes on. Any
// communicator of the process can close that circle, also one that was created apart from the
// engine's, as each of PyTorch's process groups is. So this class looks at the whole process.
#pragma once

#include <atomic>

#include "comm/communicator.hpp"

namespace shardwise {

class InterleavingDetector {
 public:
  InterleavingDetector() { ++engine_count; }
  ~InterleavingDetector() { --engine_count; }
  InterleavingDetector(const InterleavingDetector&) = delete;
  InterleavingDetector& operator=(const InterleavingDetector&) = delete;

  // Whether any pass so far has had another collective since its first gradient, or a second engine
  // may run one. The first call in a pass marks that gradient.
  bool check() {
    if (!at_first_gradient_) at_first_gradient_ = Communicator::calls_outside_engines();
    has_interleaved_ |= at_first_gradient_ != Communicator::calls_outside_engines();
    return has_interleaved_ || engine_count > 1;
  }
  void end_pass() {
    if (at_first_gradient_) check();
    at_first_gradient_.reset();
  }

 private:
  static inline std::atomic<int> engine_count = 0;

  std::optional<uint64_t> at_first_gradient_;
  bool has_interleaved_ = false;
};

}  // namespace shardwise
