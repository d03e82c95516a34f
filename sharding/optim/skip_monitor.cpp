#include "sharding/optim/skip_monitor.hpp"

#include "core/log.hpp"

namespace shardwise {
namespace {

// By default the loss scale may fall at least by this factor.
constexpr double kLeastFall = 256;

const char* cause_of(const SkipCount& count) {
  return count.overflow ? "a gradient was inf or NaN" : "the total weight or the loss scale was 0";
}

}  // namespace

void SkipMonitor::check(Stream stream) {
  const std::optional<size_t> due = copies_.take_due(stream);
  if (!due) return;
  log_until(*due + 1);
  check_limits(copies_[*due].front());
}

void SkipMonitor::record(Stream stream) {
  copies_.record(stream);
  if (copies_.is_immediate(stream)) log_all();
}

void SkipMonitor::check_now() {
  SkipCount count;
  ctx_.device().copy_now(&count, on_device_, sizeof count);
  const bool has_new_skips = count.skips > skips_in_log_;
  log_skips(count);
  if (has_new_skips) check_limits(count);
}

void SkipMonitor::log_until(size_t end) {
  for (; logged_ < end; ++logged_) log_skips(copies_[logged_].front());
}

void SkipMonitor::log_skips(const SkipCount& count) {
  if (count.skips <= skips_in_log_) return;
  skips_in_log_ = count.skips;
  if (ctx_.mesh.rank() != 0) return;
  const std::string total = cat(count.skips, " of ", count.steps, " steps skipped so far");
  log(LogLevel::kError, count.run == 0
                            ? total
                            : cat("step ", count.steps, " was skipped, since ", cause_of(count),
                                  ": ", count.run, " in a row, ", total));
}

void SkipMonitor::check_limits(const SkipCount& count) const {
  if (count.futile >= ctx_.config.max_skips) {
    fail(Status::kDiverged, count.run, " steps in a row were skipped, up to step ", count.steps,
         ", since ", cause_of(count), ". The weights are those from before them. If that is ",
         "expected, raise max_skips, which is ", ctx_.config.max_skips, ".");
  }
  const double given = ctx_.config.min_loss_scale;
  const double floor = given > 0 ? given : std::min(1.0, count.first_scale / kLeastFall);
  const bool has_fallen = count.scale < count.first_scale;
  if (count.overflow && has_fallen && count.divisor / ctx_.layout.ranks() <= floor) {
    fail(Status::kDiverged, "a gradient was inf or NaN in step ", count.steps, ", though the loss ",
         "scale had fallen to ", count.scale, ", and a lower one would flush gradients to zero. ",
         "The weights are those from before the last ", count.run, " steps. If the model needs ",
         "such a scale, lower min_loss_scale, which is ", floor, ".");
  }
}

}  // namespace shardwise
