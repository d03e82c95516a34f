#include "sharding/engine/caller_writes.hpp"

namespace shardwise {

CallerWrites::CallerWrites(EngineContext& context, const CallOrder& order,
                           const GraphCapture& graphs, Weights& weights, OptimizerState& optimizer)
    : ctx_(context),
      order_(order),
      graphs_(graphs),
      weights_(weights),
      optimizer_(optimizer),
      lends_masters_(std::ranges::any_of(ctx_.config.groups, [](const Optimizer& group) {
        return group.algorithm == Algorithm::kExternal;
      })) {}

// The caller may write as soon as it has the address, so the work here must be done by then. A
// graph that exists already would change the shards behind a seal.
void CallerWrites::note_lent(const std::string& name) {
  const Stream stream = ctx_.mesh.stream();
  if (name == tensor::kGrad || name == tensor::kGradSum) return guard_grads();
  if (name != tensor::kMaster && name != tensor::kWeights) return;
  const bool were_open = are_masters_open();
  lends_masters_ |= name == tensor::kMaster;
  const bool opens = are_masters_open() && !were_open;
  const bool guards = !monitor_.guards_shards() && !ctx_.config.trusts_writes;
  if (graphs_.has_graphs() || !(opens || guards)) return;
  if (guards) monitor_.guard_shards();
  if (order_.phase() == Phase::kBackward) return;  // The other ranks may not be waited for.
  if (opens) open_masters(stream);
  seal(stream);
  ctx_.mesh.synchronize(stream);
}

void CallerWrites::guard_grads() {
  if (monitor_.guards_grads() || ctx_.config.trusts_writes || graphs_.has_graphs()) return;
  monitor_.guard_grads();
  if (!are_grads_closed_) return;
  monitor_.seal_grads(ctx_.mesh.stream());
  ctx_.mesh.synchronize(ctx_.mesh.stream());
}

void CallerWrites::note_freed_grads(Stream stream) {
  unseal_grads(stream);
  are_grads_freed_ = true;
}

void CallerWrites::seal_grads(Stream stream) {
  if (are_grads_freed_) return;
  are_grads_closed_ = true;
  if (!monitor_.guards_grads()) return;
  ctx_.mesh.hold_caller(stream);
  monitor_.seal_grads(stream);
  ctx_.mesh.wait_for_caller(stream);
}

void CallerWrites::unseal_grads(Stream stream) {
  if (!std::exchange(are_grads_closed_, false) || !monitor_.guards_grads()) return;
  ctx_.mesh.hold_caller(stream);
  monitor_.unseal_grads(stream);
  ctx_.mesh.wait_for_caller(stream);
}

// While the caller steps weights in place, their checksums are out of date.
void CallerWrites::note_read(size_t bucket, const void* whole, Stream stream) {
  if (are_masters_open() && !optimizer_.has_master(bucket)) return;
  monitor_.add_gathered(bucket, whole, !order_.in_scope, stream);
}

void CallerWrites::open_masters(Stream stream) {
  take_all(stream);
  has_added_early_ = false;
  add_early(stream);
}

void CallerWrites::add_early(Stream stream) {
  if (std::exchange(has_added_early_, true)) return;
  for (size_t bucket = 0; bucket < ctx_.bucket_count(); ++bucket) {
    if (is_stepped_in_place(bucket)) monitor_.add_bucket(bucket, stream);
  }
}

void CallerWrites::take(size_t bucket, Stream stream) {
  monitor_.unseal(bucket, stream);
  if (!order_.in_writable_scope) weights_.read_back(bucket, stream);
}

void CallerWrites::take_all(Stream stream) {
  for (size_t bucket = 0; bucket < ctx_.bucket_count(); ++bucket) {
    take(bucket, stream);
    optimizer_.reconcile(bucket, stream);
  }
}

void CallerWrites::unseal_all(Stream stream) {
  for (size_t bucket = 0; bucket < ctx_.bucket_count(); ++bucket) monitor_.unseal(bucket, stream);
}

void CallerWrites::seal(Stream stream) {
  if (!are_masters_open() && !order_.in_writable_scope) monitor_.seal(stream);
}

void CallerWrites::compare_for_step(const std::string& label, Stream stream) {
  unseal_grads(stream);
  for (size_t bucket = 0; bucket < ctx_.bucket_count(); ++bucket) {
    if (!is_trained(bucket)) continue;
    if (!are_masters_open()) take(bucket, stream);
    if (!has_added_early_ || !is_stepped_in_place(bucket)) monitor_.add_bucket(bucket, stream);
  }
  monitor_.compare(label, stream);
}

// After sw_engine_clip some ranks may have stepped their shards already.
void CallerWrites::compare_for_export(std::optional<size_t> param, const std::string& label,
                                      Stream stream) {
  const bool is_clipped = order_.phase() == Phase::kClipped;
  if (is_clipped) add_early(stream);
  const auto is_due = [&](size_t bucket) { return !is_clipped || !is_stepped_in_place(bucket); };
  if (param && is_due(ctx_.layout.placement(*param).bucket)) monitor_.add_param(*param, stream);
  for (size_t bucket = 0; !param && bucket < ctx_.bucket_count(); ++bucket) {
    if (is_due(bucket)) monitor_.add_bucket(bucket, stream);
  }
  monitor_.compare(label, stream);
}

}  // namespace shardwise
