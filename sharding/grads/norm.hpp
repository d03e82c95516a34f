// The one small all-reduce between the two passes, the verdict that follows from it, and the loss
// scaler. All of it stays on the device.
#pragma once

#include "sharding/grads/shards.hpp"

namespace shardwise {

// As sw_step_report.
struct StepReport {
  ClipResult clip_result;
  double weight;
  double loss_scale;
};

class GradNorm {
 public:
  explicit GradNorm(const EngineContext& context);

  // Until it is forgotten, a copy of the caller's scale stands in for the scaler's.
  void use_scale(const float* scale, Stream stream) {
    s_.device().copy(&scalars()->callers_scale, scale, sizeof *scale, stream);
    uses_callers_scale_ = true;
  }
  void forget_scale() { uses_callers_scale_ = false; }

  // For when a graph may have changed what was uploaded last.
  void always_upload() { always_uploads_ = true; }

  // Adds up the ranks' norms, weights and uses, and adjusts the loss scale. Collective.
  void take(GradShards& sums, double weight, const std::vector<double>& uses, Stream stream);
  const ClipResult* compute_clip(const Clipping& clipping, Stream stream);
  // As sw_engine_find_used, on the engine's stream. `uses` are this rank's.
  void find_used(const std::vector<double>& uses, uint8_t* used);

  // These point to device memory.
  const double* norm() const { return &scalars()->unclipped.norm; }
  // For each owner, how many ranks had a gradient for it.
  const double* uses() const { return weight(totals_) + 1; }
  Scaler* scaler() const { return &scalars()->scaler; }
  SkipCount* skip_count() const { return &scalars()->skips; }

  // Once the work is done. `stepped` may be null.
  StepReport report(uint8_t* stepped) const;

 private:
  struct Scalars {
    double raw_norm;
    ClipResult unclipped;
    ClipResult clipped;
    Scaler scaler;
    float callers_scale;
    SkipCount skips;
  };

  Scalars* scalars() const { return scalars_.data<Scalars>(); }
  // The array is the norm of each rank, the weight, and the uses. A rank's norm is added only to
  // the zeros of the others, so the sum is exact in any order, for any kind of norm.
  double* weight(const Memory& array) const { return array.data<double>() + s_.layout.ranks(); }

  EngineContext s_;
  Memory own_;
  Memory totals_;
  Memory scalars_;
  // A byte for each parameter.
  Memory used_;
  bool uses_callers_scale_ = false;
  bool always_uploads_ = false;
  // What own_ has. It rarely changes.
  double uploaded_weight_ = 0;
  std::vector<double> uploaded_uses_;
};

}  // namespace shardwise
