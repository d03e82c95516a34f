// The count of skipped steps. It lives in device memory, and a kernel moves it on.
#pragma once

#include "core/buffer.hpp"

namespace shardwise {

struct SkipCount {
  int64_t steps = 0;
  int64_t skips = 0;
  // The skips since the last real step, and those of them that no fall of the loss scale preceded.
  int64_t run = 0;
  int64_t futile = 0;
  double first_scale = 0;
  // Of the latest step. The divisor is the loss scale times the total weight.
  double scale = 0;
  double divisor = 0;
  bool overflow = false;

  SW_HOST_DEVICE void note_step(bool is_skipped, double loss_scale) {
    if (steps++ == 0) first_scale = loss_scale;
    skips += is_skipped ? 1 : 0;
    run = is_skipped ? run + 1 : 0;
    futile = !is_skipped ? 0 : loss_scale < scale ? futile : futile + 1;
    scale = loss_scale;
  }
};

}  // namespace shardwise
