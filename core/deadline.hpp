// Measures time on the steady clock. The lengths of the deadlines are in timeouts.hpp.
#pragma once

#include <algorithm>
#include <chrono>

namespace shardwise {

using Clock = std::chrono::steady_clock;

class Deadline {
 public:
  // Starts a deadline `seconds` from now. More than ten years, infinity included, counts as ten
  // years.
  explicit Deadline(double seconds)
      : end_(Clock::now() + std::chrono::duration_cast<Clock::duration>(
                                std::chrono::duration<double>(std::min(seconds, 3.2e8)))) {}

  Clock::time_point end() const { return end_; }
  bool passed() const { return Clock::now() >= end_; }
  double seconds_left() const {
    return std::max(0.0, std::chrono::duration<double>(end_ - Clock::now()).count());
  }

 private:
  Clock::time_point end_;
};

class Stopwatch {
 public:
  double seconds() const { return std::chrono::duration<double>(Clock::now() - start_).count(); }

 private:
  Clock::time_point start_ = Clock::now();
};

}  // namespace shardwise
