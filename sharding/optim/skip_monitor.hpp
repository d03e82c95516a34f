// Logs skipped steps, and ends training that no longer advances.
//
// Only the device knows whether a step was skipped, so the host follows its count with a lag.
#pragma once

#include "sharding/lagged_copies.hpp"

namespace shardwise {

class SkipMonitor {
 public:
  SkipMonitor(EngineContext& context, const SkipCount* on_device)
      : ctx_(context), on_device_(on_device), copies_(context, {on_device, 1}) {}

  // Before a step's norm. Throws kDiverged, once for each step that is past a limit.
  void check(Stream stream);
  // After a step's norm. Starts the copy of its count.
  void record(Stream stream);

  // These are for an engine whose work is done.
  void log_all() { log_until(copies_.recorded()); }
  // As `check`, but reads the device's own count, which graphs move on too.
  void check_now();
  // No step so far will be an error, since their state has been replaced.
  void ignore_past_steps() { copies_.drop_all(); }

 private:
  void log_until(size_t end);
  void log_skips(const SkipCount& count);
  void check_limits(const SkipCount& count) const;

  EngineContext& ctx_;
  const SkipCount* on_device_;
  LaggedCopies<SkipCount> copies_;
  // How many of the copies have been logged.
  size_t logged_ = 0;
  int64_t skips_in_log_ = 0;
};

}  // namespace shardwise
