#include "launch/stall_watch.hpp"

#include <cmath>

#include "core/timeouts.hpp"
#include "launch/descendants.hpp"

namespace shardwise::launch {
namespace {

// The threads of a hung worker, such as those of a logger, use less than this share of a core.
constexpr double kIdleShare = 0.02;
// However many workers there are, one that is busy must use more than they all may when idle.
constexpr double kMostIdleShare = 0.25;

}  // namespace

bool StallWatch::is_stalled(const Workers& workers) {
  const double timeout = workers.timeout();
  const double limit = timeout + timeouts::kStallExtra;
  const double interval = timeouts::kStallPoll.interval(timeout);
  const double elapsed = since_look_.seconds();
  if (timeout > 0 && elapsed >= interval) {
    since_look_ = {};
    const std::optional<double> now =
        workers.take_signs_of_life() ? std::nullopt : processor_seconds_of_descendants();
    const double idle_seconds = limit * std::min(kIdleShare * workers.count(), kMostIdleShare);
    if (now && processor_seconds_ && std::abs(*now - *processor_seconds_) < idle_seconds) {
      // The time for which a job was suspended, with its supervisor, does not count.
      quiet_seconds_ += std::min(elapsed, 2 * interval);
    } else {
      quiet_seconds_ = 0;
      processor_seconds_ = now;
    }
  }
  return quiet_seconds_ >= limit;
}

Outcome stall_failure(double timeout) {
  return {.status = Status::kTimeout,
          .message = cat("the job has stalled: for ", timeout,
                         " s no rank has called Shardwise or kept the processor busy. If the ranks "
                         "must wait so long, raise ",
                         name_timeout(timeout), ".")};
}

}  // namespace shardwise::launch
