#include "sharding/io/full_weights.hpp"

namespace shardwise {

FullWeights::FullWeights(EngineContext& context, size_t unit, bool writable) : ctx_(context) {
  std::vector<Buffer> shapes(ctx_.bucket_count());
  for (size_t param = 0; param < ctx_.layout.param_count(); ++param) {
    const Param& each = ctx_.config.params[param];
    if (each.role == Role::kBuffer || (unit != kAllUnits && each.unit != unit)) continue;
    const size_t bucket = ctx_.layout.placement(param).bucket;
    buckets_.insert(bucket);
    if (!ctx_.config.keeps_weights()) shapes[bucket] = ctx_.layout.buckets()[bucket].at(nullptr);
  }
  const std::string label =
      cat("sw_engine_gather_begin(", unit == kAllUnits ? "all units" : cat("unit ", unit),
          writable ? ", writable)" : ")");
  ctx_.mesh.all().all_or_none(label, [&] { memory_ = Arena(ctx_.transient.source(), shapes); });
}

void* FullWeights::whole(size_t bucket) const {
  if (!buckets_.contains(bucket)) return nullptr;
  return ctx_.config.keeps_weights() ? ctx_.state.held(tensor::kWeights, bucket).data
                                     : memory_[bucket].data;
}

void FullWeights::gather(Weights& weights, Stream stream) {
  if (ctx_.config.keeps_weights()) return;
  for (const size_t bucket : buckets_) weights.gather(bucket, whole(bucket), stream);
}

void FullWeights::commit(Weights& weights, OptimizerState& state, Stream stream) {
  for (const size_t bucket : buckets_) {
    weights.adopt(bucket, whole(bucket), stream,
                  [&](ConstBuffer own) { state.take_changes(bucket, own, stream); });
  }
}

}  // namespace shardwise
