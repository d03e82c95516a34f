#include "launch/stall_watch.hpp"

#include <cmath>
#include <limits>

namespace shardwise::launch {
namespace {

// The threads of a hung worker, such as those of a logger, use less than this share of a core.
constexpr double kIdleShare = 0.02;
// However many workers there are, one that is busy must use more than they all may when idle.
constexpr double kMostIdleShare = 0.25;
// They also read fewer bytes than this in a second, in all.
constexpr double kIdleBytes = 100e3;

}  // namespace

void StallWatch::Spell::extend(const std::optional<Usage>& now, const Usage& allowed,
                               double elapsed) {
  if (now && at_start &&
      std::abs(now->processor_seconds - at_start->processor_seconds) < allowed.processor_seconds &&
      std::abs(now->bytes_read - at_start->bytes_read) < allowed.bytes_read) {
    seconds += elapsed;
  } else {
    *this = {.at_start = now};
  }
}

bool StallWatch::is_stalled(const Workers& workers, bool may_restart) {
  const double timeout = workers.timeout();
  const double idle_limit = timeout + timeouts::kStallExtra;
  const double silent_limit = spin_timeouts_ * timeout + timeouts::kStallExtra;
  const double interval = timeouts::kStallPoll.interval(timeout);
  if (timeout > 0 && since_look_.seconds() >= interval) {
    // The time for which a job was suspended, with its supervisor, does not count.
    const double elapsed = std::min(since_look_.seconds(), 2 * interval);
    since_look_ = {};
    const std::optional<Usage> now =
        workers.take_signs_of_life() ? std::nullopt : usage_of_descendants();
    const double share = std::min(kIdleShare * workers.count(), kMostIdleShare);
    idle_.extend(now,
                 {.processor_seconds = share * idle_limit, .bytes_read = kIdleBytes * idle_limit},
                 elapsed);
    silent_.extend(now,
                   {.processor_seconds = std::numeric_limits<double>::infinity(),
                    .bytes_read = kIdleBytes * silent_limit},
                   elapsed);
  }
  const bool is_idle = idle_.seconds >= idle_limit;
  is_spinning_ = may_restart && !is_idle && silent_.seconds >= silent_limit;
  return is_idle || is_spinning_;
}

Outcome StallWatch::failure(double timeout) const {
  const std::string what =
      is_spinning_ ? cat(spin_timeouts_ * timeout,
                         " s the ranks have computed, but none has called Shardwise or read. If "
                         "they are not spinning, call shardwise.heartbeat() or sw_heartbeat() in "
                         "that work, or")
                   : cat(timeout,
                         " s no rank has called Shardwise, computed or read. If the ranks must "
                         "wait so long,");
  return {.status = Status::kTimeout,
          .message =
              cat("the job has stalled: for over ", what, " raise ", name_timeout(timeout), ".")};
}

void StallWatch::reset() {
  if (std::exchange(is_spinning_, false)) spin_timeouts_ *= timeouts::kSpinGrowth;
  since_look_ = {};
  idle_ = silent_ = {};
}

}  // namespace shardwise::launch
