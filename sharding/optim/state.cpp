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
  if (may_lag(bucket)) take_changes(bucket, ctx_.state.shard(tensor::kWeights, bucket), stream);
}

void OptimizerState::reconcile_param(size_t param, Stream stream) {
  const size_t bucket = ctx_.layout.placement(param).bucket;
  if (!may_lag(bucket)) return;
  const Fragment own = ctx_.fragment(param);
  take_changes(bucket, ctx_.state.shard(tensor::kWeights, bucket), own.offset, own.count, stream);
}

// What the weights were before is the sent ones if they travel as differences, and otherwise the
// master as it rounds.
void OptimizerState::take_changes(size_t bucket, ConstBuffer weights, size_t first, size_t count,
                                  Stream stream) {
  const Buffer own = master(bucket);
  const Buffer sent = ctx_.state.held(tensor::kSentWeights, bucket);
  void* correction = records(tensor::kCorrection, bucket);
  if (own.data == weights.data || (!has_master(bucket) && correction == nullptr)) return;
  const WrittenWeights written =
      WrittenWeights{weights, sent.count > 0 ? sent : own, own, correction}.slice(first, count);
  if (sent.count == 0 && correction == nullptr) {
    return ctx_.kernels().reconcile(written.weights, written.master, stream);
  }
  ctx_.kernels().take_writes(written, stream);
  if (sent.count == 0) return;
  ctx_.device().copy(sent.slice(first, count).data, written.weights.data, written.weights.bytes(),
                     stream);
}

const Optimizer& OptimizerState::settings_of(size_t group) const {
  require(group < groups_.size(), "there is no group ", group, ": the engine has ", groups_.size());
  return groups_[group];
}

void OptimizerState::check_group(size_t group, const Optimizer& optimizer) const {
  const Optimizer& current = settings_of(group);
  optimizer.validate();
  require(optimizer.algorithm == current.algorithm && optimizer.moments() == current.moments(),
          "group ", group, " cannot change from ", current.describe(), " to ", optimizer.describe(),
          ": the algorithm, and whether SGD has momentum, are fixed");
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
