#include "launch/stall_watch.hpp"

#include <cmath>

#include "core/timeouts.hpp"

namespace shardwise::launch {
namespace {

// The threads of a hung worker, such as those of a logger, use less than this share of a core.
constexpr double kIdleShare = 0.02;
// However many workers there are, one that is busy must use more than they all may when idle.
constexpr double kMostIdleShare = 0.25;
// They also read fewer bytes than this in a second, in all.
constexpr double kIdleBytes = 100e3;

// Whether workers have used little enough in so many seconds to be hung.
bool is_idle(const Usage& before, const Usage& after, double seconds, int workers) {
  const double share = std::min(kIdleShare * workers, kMostIdleShare);
  return std::abs(after.processor_seconds - before.processor_seconds) < share * seconds &&
         std::abs(after.bytes_read - before.bytes_read) < kIdleBytes * seconds;
}

}  // namespace

bool StallWatch::is_stalled(const Workers& workers) {
  const double timeout = workers.timeout();
  const double limit = timeout + timeouts::kStallExtra;
  const double interval = timeouts::kStallPoll.interval(timeout);
  const double elapsed = since_look_.seconds();
  if (timeout > 0 && elapsed >= interval) {
    since_look_ = {};
    const std::optional<Usage> now =
        workers.take_signs_of_life() ? std::nullopt : usage_of_descendants();
    if (now && usage_ && is_idle(*usage_, *now, limit, workers.count())) {
      // The time for which a job was suspended, with its supervisor, does not count.
      quiet_seconds_ += std::min(elapsed, 2 * interval);
    } else {
      quiet_seconds_ = 0;
      usage_ = now;
    }
  }
  return quiet_seconds_ >= limit;
}

Outcome stall_failure(double timeout) {
  return {.status = Status::kTimeout,
          .message = cat("the job has stalled: for over ", timeout,
                         " s no rank has called Shardwise, computed or read. If the ranks must "
                         "wait so long, raise ",
                         name_timeout(timeout), ".")};
}

}  // namespace shardwise::launch
