#include "sharding/optim/offload.hpp"

namespace shardwise {

Offload::Offload(const EngineContext& context, const GradShards& sums, Weights& weights)
    : s_(context),
      sums_(sums),
      weights_(weights),
      kernels_(open_kernels({.local_size = s_.mesh.all().local_size()})),
      gradients_(s_.arena(local(s_.device(), true),
                          [&](size_t bucket) {
                            return s_.config.move_grads_to_cpu ? Buffer{} : sums.shard(bucket);
                          })),
      casts_(s_.arena(local(s_.device(), true),
                      [&](size_t bucket) { return cast_weights(s_.config, s_.layout, bucket); })),
      arrived_(s_.bucket_count()) {
  for (auto& event : arrived_) event = s_.device().make_event();
}

Buffer Offload::gradient(size_t bucket) const {
  return s_.config.move_grads_to_cpu ? sums_.shard(bucket) : gradients_[bucket];
}

// The engine's stream has nothing else to do during a step.
void Offload::fetch(Stream stream) {
  s_.mesh.follow(stream);
  const Stream own = s_.mesh.stream();
  for (size_t bucket = 0; bucket < gradients_.size(); ++bucket) {
    const Buffer to = gradients_[bucket];
    if (to.count == 0) continue;
    s_.profiler.measure(Activity::kOffload, bucket, to.bytes(), own, [&] {
      s_.device().copy(to.data, sums_.shard(bucket).data, to.bytes(), own);
    });
    arrived_[bucket]->record(own);
  }
}

void Offload::update(size_t bucket, Update update, Buffer master, Stream stream) {
  const Buffer cast = casts_[bucket];
  if (cast.count > 0) update.flat_copies = {{cast.data}, cast.dtype};
  s_.mesh.wait(*arrived_[bucket]);
  kernels_->update(update, {});

  const Buffer fresh = cast.count > 0 ? cast : master;
  const Buffer shard = weights_.shard(bucket);
  s_.profiler.measure(Activity::kOffload, bucket, fresh.bytes(), stream,
                      [&] { s_.device().copy(shard.data, fresh.data, fresh.bytes(), stream); });
  weights_.publish(bucket, shard, stream);
}

}  // namespace shardwise
