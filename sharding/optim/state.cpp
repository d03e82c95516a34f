#include "sharding/optim/state.hpp"

namespace shardwise {

OptimizerState::OptimizerState(EngineContext& context)
    : ctx_(context),
      steps_(ctx_.device().allocate(ctx_.layout.param_count() * sizeof(int64_t))),
      groups_(ctx_.config.groups),
      device_groups_(ctx_.device().allocate_copy(groups_)) {}

Buffer OptimizerState::master(size_t bucket) const {
  return ctx_.state.shard(has_master(bucket) ? tensor::kMaster : tensor::kWeights, bucket);
}

void OptimizerState::reconcile(size_t bucket, Stream stream) {
  if (!may_lag(bucket)) return;
  ctx_.kernels().reconcile(ctx_.state.shard(tensor::kWeights, bucket), master(bucket), stream);
}

void OptimizerState::reconcile_param(size_t param, Stream stream) {
  const size_t bucket = ctx_.layout.placement(param).bucket;
  if (!may_lag(bucket)) return;
  const Fragment own = ctx_.fragment(param);
  ctx_.kernels().reconcile(ctx_.state.shard(tensor::kWeights, bucket).slice(own.offset, own.count),
                           master(bucket).slice(own.offset, own.count), stream);
}

void OptimizerState::check_group(size_t group, const Optimizer& optimizer) const {
  require(group < groups_.size(), "there is no group ", group, ": the engine has ", groups_.size());
  optimizer.validate();
  require(optimizer.algorithm == groups_[group].algorithm &&
              optimizer.moments() == groups_[group].moments(),
          "group ", group, " cannot change from ", groups_[group].describe(), " to ",
          optimizer.describe(), ": the algorithm, and whether SGD has momentum, are fixed");
}

void OptimizerState::set_group(size_t group, const Optimizer& optimizer) {
  check_group(group, optimizer);
  groups_[group] = optimizer;
  groups_changed_ = true;
}

const Optimizer* OptimizerState::device_groups(Stream stream) {
  if (groups_changed_) {
    ctx_.device().upload(device_groups_.data(), std::as_bytes(std::span(groups_)), stream);
    groups_changed_ = false;
  }
  return device_groups_.data<Optimizer>();
}

}  // namespace shardwise
