#include "sharding/optim/offload.hpp"

namespace shardwise {

Offload::Offload(EngineContext& context)
    : ctx_(context),
      kernels_(open_kernels({.local_size = ctx_.mesh.all().local_size()})),
      arrived_(ctx_.bucket_count()) {
  for (auto& event : arrived_) event = ctx_.device().make_event();
}

// The copies go on the engine's stream, which has nothing else to do during a step.
void Offload::fetch(Stream stream) {
  ctx_.mesh.wait_for_caller(stream);
  const Stream own = ctx_.mesh.stream();
  for (size_t bucket = 0; bucket < ctx_.bucket_count(); ++bucket) {
    const Buffer from = ctx_.state.held(tensor::kDeviceGrad, bucket);
    if (from.count == 0) continue;
    ctx_.profiler.measure(Activity::kOffload, bucket, from.bytes(), own, [&] {
      ctx_.device().copy(ctx_.state.held(tensor::kGrad, bucket).data, from.data, from.bytes(), own);
    });
    arrived_[bucket]->record(own);
  }
}

void Offload::update(size_t bucket, Update update, Buffer master, Buffer shard, Stream stream) {
  const Buffer cast = ctx_.state.held(tensor::kHostWeights, bucket);
  if (cast.count > 0) update.flat_copies = {{cast.data}, cast.dtype};
  ctx_.mesh.wait(*arrived_[bucket]);
  kernels_->update(update, {});

  const Buffer fresh = cast.count > 0 ? cast : master;
  ctx_.profiler.measure(Activity::kOffload, bucket, fresh.bytes(), stream,
                        [&] { ctx_.device().copy(shard.data, fresh.data, fresh.bytes(), stream); });
}

}  // namespace shardwise
