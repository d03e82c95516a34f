// Computes the global gradient norm, decides whether to skip the step, and moves the loss scale.
//
// One all-reduce of doubles carries all that the step needs from the other ranks: each rank's norm,
// the normalizer, and a flag for each parameter that a rank used. A rank puts its norm at its own
// index and zeros at the others, so the sum is exact in any order, and the norms can then be folded
// for any kind of norm. The results stay on the device, so the host need not wait.
#pragma once

#include "sharding/grads/shards.hpp"

namespace shardwise {

// As sw_step_report.
struct StepReport {
  ClipResult clip_result;
  double normalizer;
  double loss_scale;
};

class GradNorm {
 public:
  explicit GradNorm(EngineContext& context);

  // Until it is forgotten, a copy of the caller's scale stands in for the scaler's.
  void use_scale(const float* scale, Stream stream) {
    ctx_.device().copy(&scalars()->callers_scale, scale, sizeof *scale, stream);
    uses_callers_scale_ = true;
  }
  void forget_scale() { uses_callers_scale_ = false; }

  // The next `measure` uploads its inputs even if they are unchanged: a graph may replace them.
  void forget_uploads() {
    uploaded_uses_.clear();
    uploaded_normalizer_.reset();
  }

  // The next `measure` is of the same step as the last, which then does not count.
  void take_back(Stream stream) {
    ctx_.device().copy(skip_count(), &scalars()->earlier_skips, sizeof(SkipCount), stream);
  }

  // Adds up the ranks' norms, normalizers and uses, and adjusts the loss scale. Collective.
  void measure(GradShards& shards, double normalizer, const std::vector<double>& uses,
               Stream stream);
  // The factor that unscales, normalizes and clips the gradients. It is in device memory.
  const ClipResult* compute_clip(const Clipping& clipping, Stream stream);
  // As sw_engine_find_used, on the engine's stream. `uses` are this rank's.
  void find_used(const std::vector<double>& uses, uint8_t* used);

  // These point to device memory.
  const double* norm() const { return &scalars()->unclipped.norm; }
  // For each owner, how many ranks had a gradient for it.
  const double* uses() const { return normalizer_in(totals_) + 1; }
  Scaler* scaler() const { return &scalars()->scaler; }
  SkipCount* skip_count() const { return &scalars()->skips; }

  // The last step's results, once its work is done. `stepped` may be null.
  StepReport report(uint8_t* stepped) const;

 private:
  struct Scalars {
    // Of the sums as they are, before the loss scale and the normalizer.
    double raw_norm = 0;
    ClipResult unclipped = {};
    ClipResult clipped = {};
    Scaler scaler;
    float callers_scale = 1;
    SkipCount skips = {};
    SkipCount earlier_skips = {};
  };

  Scalars* scalars() const { return scalars_.data<Scalars>(); }
  // Both arrays hold the norm of each rank, the normalizer, and the uses.
  double* normalizer_in(const Memory& array) const {
    return array.data<double>() + ctx_.layout.ranks();
  }

  EngineContext& ctx_;
  // The all-reduce's input and output.
  Memory own_;
  Memory totals_;
  Memory scalars_;
  // For find_used: a byte for each parameter.
  Memory used_;
  bool uses_callers_scale_ = false;
  // The normalizer and the uses that own_ has. They rarely change.
  std::optional<double> uploaded_normalizer_;
  std::vector<double> uploaded_uses_;
};

}  // namespace shardwise
