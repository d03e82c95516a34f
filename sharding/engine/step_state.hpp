// What this rank has done in the current step, apart from the order of its calls.
//
// The *normalizer* is what the summed gradients are divided by, such as a count of tokens. The C
// API calls it the weight.
#pragma once

#include "sharding/engine/call_order.hpp"

namespace shardwise {

class StepState {
 public:
  explicit StepState(const Config& config) : config_(config) {}

  // Whether this rank has run out of batches while others go on. Its gradients are thrown away.
  bool discards = false;
  // Whether this pass has had its error for a missing gradient, which a strict engine gives once.
  bool has_reported_missing = false;
  // Whether any step so far has taken its norm, so that there is a report.
  bool has_report = false;

  void add_normalizer(double normalizer) {
    require(config_.weighted, "the engine takes no weights: create it with `weighted` set");
    const double total = normalizer_.value_or(0) + normalizer;
    require(normalizer >= 0 && is_finite(total), "a weight must be finite and at least 0, but is ",
            normalizer);
    if (!discards) normalizer_ = total;
  }
  // This rank's term of the sum. Without `weighted` that is 1, even if it has no batch.
  double normalizer() const { return config_.weighted ? normalizer_.value_or(0) : 1; }
  void expect_normalizer(const char* call) const {
    if (!config_.weighted || normalizer_ || !has_had_batch_) return;
    out_of_order(call, "the engine is weighted: call sw_engine_add_weight first");
  }

  void end_pass(bool had_batch) {
    has_had_batch_ |= had_batch;
    has_reported_missing = false;
  }
  void end_step() {
    normalizer_.reset();
    has_had_batch_ = false;
  }

 private:
  const Config& config_;
  std::optional<double> normalizer_;
  bool has_had_batch_ = false;
};

}  // namespace shardwise
