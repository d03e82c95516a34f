// Notices that all workers of a machine have hung. The ranks' own timeouts cannot, because they run
// only in a rank that waits for another.
//
// Workers show that they live by calling the library, by computing, as in a long evaluation, or by
// reading, as for an upload. The processes that they have started count too.
#pragma once

#include "launch/descendants.hpp"
#include "launch/workers.hpp"

namespace shardwise::launch {

class StallWatch {
 public:
  // Looks at the workers if that is due. Returns whether they have shown no life for longer than
  // their timeout. That is never so before they have resumed or saved.
  bool is_stalled(const Workers& workers);

 private:
  Stopwatch since_look_;
  // How long the workers have shown no life, and what they had used when that began.
  double quiet_seconds_ = 0;
  std::optional<Usage> usage_;
};

// The failure of a job whose machines have all stalled.
Outcome stall_failure(double timeout);

}  // namespace shardwise::launch
