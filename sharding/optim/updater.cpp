#include "sharding/optim/updater.hpp"

namespace shardwise {

Updater::Updater(const EngineContext& context, const GradShards& sums, Weights& weights,
                 OptimizerState& state)
    : s_(context),
      sums_(sums),
      weights_(weights),
      state_(state),
      coefficients_(local(s_.device(), s_.config.move_params_to_cpu)(s_.layout.param_count() *
                                                                     sizeof(Coefficients))) {
  if (s_.config.move_params_to_cpu) offload_.emplace(context, sums, weights);
  std::vector<uint32_t> group_of;
  group_of.reserve(s_.config.params.size());
  for (const Param& param : s_.config.params) group_of.push_back(param.group);
  group_of_ = s_.device().allocate_copy(group_of);

  Kernels& kernels = offload_ ? offload_->kernels() : s_.kernels();
  for (size_t bucket = 0; bucket < s_.bucket_count(); ++bucket) {
    if (s_.layout.buckets()[bucket].role != Role::kTrained) continue;
    const std::vector<Fragment> fragments = s_.fragments(bucket);
    const auto table = [&](Buffer shard) { return table_of(kernels, fragments, shard); };
    const Update update{table(state.master(bucket)), table(gradient(bucket)),
                        table(state.moment(0, bucket)), table(state.moment(1, bucket)),
                        coefficients_.data<Coefficients>()};
    tasks_.push_back(
        {bucket, update,
         offload_ ? table_of(s_.kernels(), fragments, sums.shard(bucket)) : update.grads});
  }
}

Buffer Updater::gradient(size_t bucket) const {
  return offload_ ? offload_->gradient(bucket) : sums_.shard(bucket);
}

void Updater::clip(const ClipResult* clip_result, Stream stream) {
  for (const Task& task : tasks_) s_.kernels().clip(task.sums, clip_result, stream);
  if (offload_) offload_->fetch(stream);
}

void Updater::update(const ClipResult* clip_result, const double* uses, Mode mode, Stream stream) {
  const bool clipped = mode.is_clipped;
  if (offload_ && !clipped) offload_->fetch(stream);
  if (offload_ && mode.reconciles) {
    for (const Task& task : tasks_) state_.reconcile(task.bucket, stream);
  }
  // An offloaded update copies whole shards up, so it needs the resting weights too. So do the
  // replicas, if the caller may have changed them.
  s_.kernels().prepare(
      {s_.layout.param_count(), clip_result, state_.device_groups(stream),
       group_of_.data<uint32_t>(), uses, static_cast<int64_t*>(state_.steps().data),
       coefficients_.data<Coefficients>(), clipped, clipped || offload_.has_value()},
      stream);
  if (offload_) s_.mesh.finish(stream);
  for (Task& task : tasks_) {
    const size_t sent = s_.config.keeps_weights() ? sent_to_gather(s_.layout, task.bucket) : 0;
    s_.profiler.begin(Activity::kUpdate, task.bucket, stream);
    const Stream last = run(task, mode.reconciles, stream);
    s_.profiler.end(Activity::kUpdate, task.bucket, sent, last);
  }
}

Stream Updater::run(Task& task, bool reconciles, Stream stream) {
  const size_t bucket = task.bucket;
  if (offload_) {
    offload_->update(bucket, task.update, state_.master(bucket), stream);
    return stream;
  }
  return weights_.publish(bucket, stream, [&](const PeerBuffers& peers) {
    task.update.flat_copies = peers;
    if (state_.has_master(bucket))
      task.update.flat_copies.data.push_back(weights_.shard(bucket).data);
    const bool compares = reconciles && state_.may_lag(bucket);
    task.update.published = compares ? weights_.shard(bucket) : Buffer{};
    s_.kernels().update(task.update, stream);
  });
}

void Updater::count_memory(MemoryUse& use) const {
  if (offload_) offload_->count_memory(use);
}

}  // namespace shardwise
