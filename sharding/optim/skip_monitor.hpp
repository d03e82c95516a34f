// Logs skipped steps, and ends training that no longer advances.
//
// Only the device knows whether a step was skipped. Each step copies the count to the host, which
// looks at it a fixed number of steps later. So it need not wait for the device, and all ranks get
// the error in the same call.
#pragma once

#include "sharding/context.hpp"

namespace shardwise {

class SkipMonitor {
 public:
  SkipMonitor(EngineContext& context, const SkipCount* on_device);

  // Before a step's norm. Throws kDiverged, once for each step that is past a limit.
  void check(Stream stream);
  // After a step's norm. Starts the copy of its count.
  void record(Stream stream);

  // These are for an engine whose work is done.
  void log_all() { log_until(recorded_); }
  // As `check`, but reads the device's own count, which graphs move on too.
  void check_now();
  // No step so far will be an error, since their state has been replaced.
  void ignore_past_steps() { checked_ = recorded_; }

 private:
  static constexpr size_t kLag = 8;

  // Whether work on the stream is done when its call returns, so that no lag is needed.
  bool is_immediate(Stream stream) const;
  const SkipCount& copy(size_t step) const { return copies_.data<SkipCount>()[step % kLag]; }
  void log_until(size_t end);
  void log_skips(const SkipCount& count);
  void check_limits(const SkipCount& count) const;

  EngineContext& ctx_;
  const SkipCount* on_device_;
  Memory copies_;
  std::array<std::unique_ptr<Event>, kLag> arrived_;
  // How many of the copies have been started, logged and checked.
  size_t recorded_ = 0;
  size_t logged_ = 0;
  size_t checked_ = 0;
  int64_t skips_in_log_ = 0;
};

}  // namespace shardwise
