// The dynamic loss scale. It lives in device memory, where a kernel advances it.
#pragma once

#include <cfloat>

#include "core/buffer.hpp"

namespace shardwise {

// The settings of sw_scaler. The defaults keep the scale at 1.
struct ScalerRule {
  double initial = 1;
  double growth = 1;
  double backoff = 1;
  int64_t interval = 1;

  void validate() const {
    require(initial >= FLT_MIN && initial <= FLT_MAX,
            "initial must be above 0 and finite in fp32, but is ", initial);
    require(growth >= 1 && growth <= FLT_MAX, "growth must be finite and at least 1, but is ",
            growth);
    require(backoff > 0 && backoff <= 1, "backoff must be above 0 and at most 1, but is ", backoff);
    require(interval > 0 && interval <= INT32_MAX, "interval must be from 1 to 2^31 - 1, but is ",
            interval);
  }
  std::string describe() const {
    return cat("a scaler from ", initial, " with growth ", growth, ", backoff ", backoff,
               ", interval ", interval);
  }
};

struct Scaler {
  struct Progress {
    float scale;
    int32_t good_steps;
  };

  ScalerRule rule;
  Progress progress;

  static Scaler starting(const ScalerRule& rule) {
    return {rule, {static_cast<float>(rule.initial), 0}};
  }

  // Lowers the scale after an overflow, and raises it after `interval` good steps. It stays a
  // normal float: at 0 or infinity every later step would be skipped.
  SW_HOST_DEVICE void advance(bool overflow) {
    if (!overflow && ++progress.good_steps < rule.interval) return;
    const double next = progress.scale * (overflow ? rule.backoff : rule.growth);
    if (next >= FLT_MIN && next <= FLT_MAX) progress.scale = static_cast<float>(next);
    progress.good_steps = 0;
  }
};

}  // namespace shardwise
