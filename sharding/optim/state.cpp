#include "sharding/optim/state.hpp"

namespace shardwise {
namespace {

constexpr size_t kMoments = 2;

}  // namespace

OptimizerState::OptimizerState(const EngineContext& context, const Weights& weights)
    : s_(context),
      weights_(weights),
      masters_(s_.arena(
          source(), [&](size_t bucket) { return master_weights(s_.config, s_.layout, bucket); })),
      steps_(s_.device().allocate(s_.layout.param_count() * sizeof(int64_t))),
      groups_(s_.config.groups),
      device_groups_(s_.device().allocate_copy(groups_)) {
  for (const int index : {0, 1}) {
    named_.push_back({cat("moment", index + 1), s_.arena(source(), [&](size_t bucket) {
                        return shardwise::moment(s_.config, s_.layout, bucket, index);
                      })});
  }
}

Buffer OptimizerState::master(size_t bucket) const {
  return has_master(bucket) ? masters_[bucket] : weights_.shard(bucket);
}

void OptimizerState::reconcile(size_t bucket, Stream stream) {
  if (may_lag(bucket)) s_.kernels().reconcile(weights_.shard(bucket), masters_[bucket], stream);
}

void OptimizerState::reconcile_param(size_t param, Stream stream) {
  const size_t bucket = s_.layout.placement(param).bucket;
  if (!may_lag(bucket)) return;
  const Fragment own = s_.fragment(param);
  s_.kernels().reconcile(weights_.shard(bucket).slice(own.offset, own.count),
                         masters_[bucket].slice(own.offset, own.count), stream);
}

std::vector<std::string> OptimizerState::names(size_t param) const {
  if (s_.config.params[param].role != Role::kTrained) return {};
  const size_t moments = groups_[s_.config.params[param].group].moments();
  std::vector<std::string> names;
  for (size_t i = 0; i < named_.size(); ++i) {
    if (i < kMoments ? i < moments : s_.config.is_external(param)) names.push_back(named_[i].name);
  }
  return names;
}

Buffer OptimizerState::named(const std::string& name, size_t bucket) const {
  return std::find_if(named_.begin(), named_.end(), [&](const Named& n) { return n.name == name; })
      ->shards[bucket];
}

void OptimizerState::add(const std::string& name) {
  Arena shards;
  s_.mesh.all().all_or_none(cat("sw_engine_add_state(\"", name, "\")"), [&] {
    require(!name.empty() && name.find('/') == name.npos, "a state needs a name, without a slash");
    bool is_taken = name == "weights" || name == "master" || name == "grad" || name == "step";
    for (const Named& other : named_) is_taken |= other.name == name;
    require(!is_taken, "the engine has a tensor named \"", name, "\" already");
    shards = s_.arena(source(), [&](size_t bucket) {
      const std::vector<size_t>& params = s_.layout.buckets()[bucket].params;
      const auto is_external = [&](size_t param) { return s_.config.is_external(param); };
      return std::any_of(params.begin(), params.end(), is_external)
                 ? reduced_gradient(s_.layout, bucket)
                 : Buffer{};
    });
    require(shards.bytes() > 0, "no parameter is in an SW_EXTERNAL group, so none would have it");
  });
  named_.push_back({name, std::move(shards)});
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
    s_.device().upload(device_groups_.data(), std::as_bytes(std::span(groups_)), stream);
    groups_changed_ = false;
  }
  return device_groups_.data<Optimizer>();
}

void OptimizerState::count_memory(MemoryUse& use) const {
  size_t& bytes = s_.config.move_params_to_cpu ? use.offloaded : use.optimizer;
  bytes += masters_.bytes();
  for (const Named& each : named_) bytes += each.shards.bytes();
}

}  // namespace shardwise
