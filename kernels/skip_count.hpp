// The count of skipped steps. It lives in device memory, where a kernel updates it.
#pragma once

#include "core/buffer.hpp"

namespace shardwise {

struct SkipCount {
  int64_t steps = 0;
  int64_t skips = 0;
  // The skips since the last real step, and how many of them did not follow a fall of the loss
  // scale.
  int64_t run = 0;
  int64_t futile = 0;
  double first_scale = 0;
  // The latest step's loss scale, that times its loss normalizer, and whether it overflowed.
  double scale = 0;
  double divisor = 0;
  bool overflow = false;

  SW_HOST_DEVICE void note_step(bool is_skipped, double loss_scale) {
    if (steps++ == 0) first_scale = loss_scale;
    skips += is_skipped ? 1 : 0;
    run = is_skipped ? run + 1 : 0;
    const bool scale_fell = loss_scale < scale;
    futile = is_skipped ? futile + (scale_fell ? 0 : 1) : 0;
    scale = loss_scale;
  }
};

}  // namespace shardwise
