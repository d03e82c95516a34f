#include "sharding/io/full_weights.hpp"

namespace shardwise {

FullWeights::FullWeights(const EngineContext& context, size_t unit, bool writable)
    : s_(context), writable_(writable), covers_(s_.bucket_count()), wholes_(s_.bucket_count()) {
  for (size_t param = 0; param < s_.layout.param_count(); ++param) {
    const Param& each = s_.config.params[param];
    if (each.role == Role::kBuffer || (unit != kAllUnits && each.unit != unit)) continue;
    covers_[s_.layout.placement(param).bucket] = true;
  }
  const std::string label =
      cat("sw_engine_gather_begin(", unit == kAllUnits ? "all units" : cat("unit ", unit),
          writable ? ", writable)" : ")");
  s_.mesh.all().all_or_none(label, [&] {
    memory_ = s_.arena(s_.passing.source(), [&](size_t bucket) {
      const bool needed = covers_[bucket] && !s_.config.keeps_weights();
      return needed ? s_.layout.buckets()[bucket].at(nullptr) : Buffer{};
    });
  });
}

void FullWeights::gather(Weights& weights, Stream stream) {
  for (size_t bucket = 0; bucket < covers_.size(); ++bucket) {
    if (!covers_[bucket]) continue;
    wholes_[bucket] = (s_.config.keeps_weights() ? weights.held(bucket) : memory_[bucket]).data;
    if (s_.config.keeps_weights()) continue;
    const Member whole{bucket, 0, 0};
    weights.gather({&whole, 1}, wholes_[bucket], cat("the gather of bucket ", bucket), stream);
  }
}

void FullWeights::commit(Weights& weights, const OptimizerState& state, Stream stream) {
  for (size_t bucket = 0; bucket < covers_.size(); ++bucket) {
    if (!covers_[bucket]) continue;
    weights.adopt(bucket, wholes_[bucket], stream);
    if (!state.has_master(bucket)) continue;
    s_.kernels().reconcile(weights.shard(bucket), state.master(bucket), stream);
  }
}

}  // namespace shardwise
