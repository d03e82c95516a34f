#include "sharding/optim/updater.hpp"

namespace shardwise {

Updater::Updater(EngineContext& context, const GradShards& grads, Weights& weights,
                 OptimizerState& state)
    : ctx_(context),
      weights_(weights),
      state_(state),
      coefficients_(local(ctx_.device(), ctx_.config.move_params_to_cpu)(ctx_.layout.param_count() *
                                                                         sizeof(Coefficients))) {
  if (ctx_.config.move_params_to_cpu) offload_.emplace(context, weights);
  std::vector<uint32_t> group_of;
  group_of.reserve(ctx_.config.params.size());
  for (const Param& param : ctx_.config.params) group_of.push_back(param.group);
  group_of_ = ctx_.device().allocate_copy(group_of);

  Kernels& kernels = offload_ ? offload_->kernels() : ctx_.kernels();
  for (size_t bucket = 0; bucket < ctx_.bucket_count(); ++bucket) {
    if (ctx_.layout.buckets()[bucket].role != Role::kTrained) continue;
    const std::vector<Fragment> fragments =
        ctx_.layout.fragments(bucket, ctx_.mesh.shards().rank(), ctx_.mesh.shards().size());
    const auto table = [&](const char* name) {
      return table_of(kernels, fragments, ctx_.state.shard(name, bucket));
    };
    Update update{table_of(kernels, fragments, state.master(bucket)), table(tensor::kGrad),
                  table(tensor::kMoments[0]), table(tensor::kMoments[1]),
                  coefficients_.data<Coefficients>()};
    update.pass_bytes = grads.bytes_on_machine();
    tasks_.push_back(
        {bucket, update,
         offload_ ? table_of(ctx_.kernels(), fragments, grads.shard(bucket)) : update.grads});
  }
}

void Updater::clip(const ClipResult* clip_result, Stream stream) {
  for (const Task& task : tasks_) ctx_.kernels().clip(task.reduced, clip_result, stream);
  if (offload_) offload_->fetch(stream);
}

void Updater::update(const ClipResult* clip_result, const double* uses, Mode mode, Stream stream) {
  const bool clipped = mode.is_clipped;
  if (offload_ && !clipped) offload_->fetch(stream);
  if (offload_ && mode.reconciles) {
    for (const Task& task : tasks_) state_.reconcile(task.bucket, stream);
  }
  // The last argument has the kernel write the weights of parameters that do not step, too. An
  // offloaded update copies whole shards up, and after `clip` the caller may have changed them.
  ctx_.kernels().prepare(
      {ctx_.layout.param_count(), clip_result, state_.device_groups(stream),
       group_of_.data<uint32_t>(), uses, static_cast<int64_t*>(state_.steps().data),
       coefficients_.data<Coefficients>(), clipped, clipped || offload_.has_value()},
      stream);
  if (offload_) ctx_.mesh.synchronize(stream);
  for (Task& task : tasks_) {
    const size_t sent = ctx_.config.keeps_weights() ? ctx_.traffic().to_gather(task.bucket) : 0;
    ctx_.profiler.begin(Activity::kUpdate, task.bucket, stream);
    const Stream last = run(task, mode.reconciles, stream);
    ctx_.profiler.end(Activity::kUpdate, task.bucket, sent, last);
  }
}

Stream Updater::run(Task& task, bool reconciles, Stream stream) {
  const size_t bucket = task.bucket;
  if (offload_) {
    offload_->update(bucket, task.update, state_.master(bucket), stream);
    return stream;
  }
  return weights_.publish(bucket, stream, [&](const PeerBuffers& peers) {
    const Buffer own = weights_.shard(bucket);
    task.update.flat_copies = peers;
    if (state_.has_master(bucket)) task.update.flat_copies.data.push_back(own.data);
    const bool compares = reconciles && state_.may_lag(bucket);
    task.update.published = compares ? own : Buffer{};
    ctx_.kernels().update(task.update, stream);
  });
}

}  // namespace shardwise
