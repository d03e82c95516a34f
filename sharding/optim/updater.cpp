#include "sharding/optim/updater.hpp"

#include "core/hash.hpp"

namespace shardwise {

Updater::Updater(EngineContext& context, const GradShards& grads, Weights& weights,
                 OptimizerState& state)
    : ctx_(context),
      weights_(weights),
      state_(state),
      coefficients_(local(ctx_.device(), ctx_.config.move_params_to_cpu)(ctx_.layout.param_count() *
                                                                         sizeof(Coefficients))) {
  if (ctx_.config.move_params_to_cpu) offload_.emplace(context);
  std::vector<uint32_t> group_of;
  group_of.reserve(ctx_.config.params.size());
  for (const Param& param : ctx_.config.params) group_of.push_back(param.group);
  group_of_ = ctx_.device().allocate_copy(group_of);
  if (ctx_.config.state_bits == 8) seeds_ = make_seeds();

  for (size_t bucket = 0; bucket < ctx_.bucket_count(); ++bucket) {
    if (ctx_.layout.buckets()[bucket].role != Role::kTrained) continue;
    const std::vector<Fragment> fragments =
        ctx_.layout.fragments(bucket, ctx_.mesh.shards().rank(), ctx_.mesh.shards().size());
    Update update = update_of(bucket, fragments);
    update.pass_bytes = grads.bytes_on_machine();
    const bool has_table = !offload_ && !update.encoded;
    tasks_.push_back(
        {bucket, update,
         has_table ? update.grads : table_of(ctx_.kernels(), fragments, grads.shard(bucket))});
  }
}

Update Updater::update_of(size_t bucket, const std::vector<Fragment>& fragments) const {
  Kernels& kernels = offload_ ? offload_->kernels() : ctx_.kernels();
  const TensorTable params = table_of(kernels, fragments, state_.master(bucket));
  const Coefficients* coefficients = coefficients_.data<Coefficients>();
  if (ctx_.config.state_bits == 8) {
    Update update{params, {}, {}, {}, coefficients};
    update.encoded = {.grads = ctx_.state.shard(tensor::kGrad, bucket),
                      .correction = state_.records(tensor::kCorrection, bucket),
                      .moment1 = state_.records(tensor::kMoments[0], bucket),
                      .moment2 = state_.records(tensor::kMoments[1], bucket)};
    return update;
  }
  const auto table = [&](const char* name) {
    return table_of(kernels, fragments, ctx_.state.shard(name, bucket));
  };
  return {params, table(tensor::kGrad), table(tensor::kMoments[0]), table(tensor::kMoments[1]),
          coefficients};
}

// The kernel adds a block's number in the shard. What it gets then depends only on the parameter's
// name and on the block's number in the parameter, and so not on the layout or the ranks.
Memory Updater::make_seeds() const {
  std::vector<uint32_t> seeds;
  for (size_t param = 0; param < ctx_.layout.param_count(); ++param) {
    const Fragment own = ctx_.fragment(param);
    seeds.push_back(fingerprint(ctx_.config.params[param].name) + own.first / kBlockSize -
                    own.offset / kBlockSize);
  }
  return ctx_.device().allocate_copy(seeds);
}

void Updater::clip(const ClipResult* clip_result, Stream stream) {
  for (const Task& task : tasks_) ctx_.kernels().clip(task.reduced, clip_result, stream);
  if (offload_) offload_->fetch(stream);
}

void Updater::update(const ClipResult* clip_result, const double* uses, Mode mode, Stream stream) {
  const bool clipped = mode.is_clipped;
  if (offload_ && !clipped) offload_->fetch(stream);
  const bool reconciles_apart = offload_ || ctx_.config.sends_differences();
  if (reconciles_apart && mode.reconciles) {
    for (const Task& task : tasks_) state_.reconcile(task.bucket, stream);
  }
  // `publishes_all` has the kernel write the weights of parameters that do not step, too. An
  // offloaded update copies whole shards up, and after `clip` the caller may have changed them.
  ctx_.kernels().prepare({.params = ctx_.layout.param_count(),
                          .clip_result = clip_result,
                          .groups = state_.device_groups(stream),
                          .group_of = group_of_.data<uint32_t>(),
                          .uses = uses,
                          .steps = static_cast<int64_t*>(state_.steps().data),
                          .coefficients = coefficients_.data<Coefficients>(),
                          .clipped = clipped,
                          .publishes_all = clipped || offload_.has_value(),
                          .seeds = seeds_.data<uint32_t>()},
                         stream);
  if (offload_) ctx_.mesh.synchronize(stream);
  for (Task& task : tasks_) {
    const size_t sent = ctx_.config.keeps_weights() ? ctx_.traffic().to_gather(task.bucket) : 0;
    ctx_.profiler.begin(Activity::kUpdate, task.bucket, stream);
    const Stream last = run(task, clip_result, mode.reconciles, stream);
    ctx_.profiler.end(Activity::kUpdate, task.bucket, sent, last);
  }
}

Stream Updater::run(Task& task, const ClipResult* clip_result, bool reconciles, Stream stream) {
  const size_t bucket = task.bucket;
  const bool sends_differences = ctx_.config.sends_differences();
  const Buffer own = weights_.shard(bucket);
  if (offload_) {
    const Buffer fresh = sends_differences ? weights_.sent(bucket) : own;
    offload_->update(bucket, task.update, state_.master(bucket), fresh, stream);
    weights_.encode(bucket, &clip_result->skip, stream);
    if (sends_differences) return weights_.publish_difference(bucket, stream);
    weights_.publish(bucket, own, stream);
    return stream;
  }
  const bool compares = reconciles && state_.may_lag(bucket) && !sends_differences;
  task.update.published = compares ? own : Buffer{};
  task.update.sent = weights_.encoding_of(bucket, &clip_result->skip);
  if (task.update.sent) {
    ctx_.kernels().update(task.update, stream);
    return sends_differences ? weights_.publish_difference(bucket, stream) : stream;
  }
  return weights_.publish(bucket, stream, [&](const PeerBuffers& peers) {
    task.update.flat_copies = peers;
    if (state_.has_master(bucket)) task.update.flat_copies.data.push_back(own.data);
    ctx_.kernels().update(task.update, stream);
  });
}

}  // namespace shardwise
