#include "sharding/updater.hpp"

namespace shardwise {
namespace {

int moments_needed(const Config& config, const Bucket& bucket) {
  int most = 0;
  for (const size_t param : bucket.params) {
    most = std::max(most, config.groups[config.params[param].group].moments());
  }
  return most;
}

}  // namespace

Updater::Updater(const Config& config, const Layout& layout, const Mesh& mesh, Weights& weights,
                 const Reducer& reducer)
    : mesh_(mesh), weights_(weights), groups_(config.groups), param_count_(config.params.size()) {
  Device& device = mesh.device();
  const std::vector<Bucket>& buckets = layout.buckets();
  const auto shards_where = [&](const std::function<bool(const Bucket&)>& needed) {
    return Arena(device, buckets.size(), [&](size_t bucket) {
      return Buffer{nullptr, needed(buckets[bucket]) ? weights.shard(bucket).count : 0,
                    Dtype::kF32};
    });
  };
  masters_ = shards_where([](const Bucket& bucket) { return bucket.dtype != Dtype::kF32; });
  for (const int moment : {0, 1}) {
    moments_[moment] =
        shards_where([&](const Bucket& bucket) { return moments_needed(config, bucket) > moment; });
  }

  std::vector<uint32_t> group_of;
  for (const Param& param : config.params) group_of.push_back(param.group);
  group_of_ = device.allocate_copy(group_of);
  device_groups_ = device.allocate_copy(groups_);
  steps_ = device.allocate(param_count_ * sizeof(int64_t));
  coefficients_ = device.allocate(param_count_ * sizeof(Coefficients));

  for (size_t bucket = 0; bucket < buckets.size(); ++bucket) {
    const auto fragments = layout.fragments(bucket, mesh.shards().rank(), mesh.shards().size());
    const auto table = [&](Buffer shard) { return table_of(mesh.kernels(), fragments, shard); };
    const bool has_master = masters_[bucket].count > 0;
    updates_.push_back({table(has_master ? masters_[bucket] : weights.shard(bucket)),
                        table(reducer.shard(bucket)), table(moments_[0][bucket]),
                        table(moments_[1][bucket]), coefficients_.data<Coefficients>()});
  }
}

void Updater::take_masters(Stream stream) {
  for (size_t bucket = 0; bucket < masters_.size(); ++bucket) {
    if (masters_[bucket].count == 0) continue;
    mesh_.kernels().convert(weights_.shard(bucket), masters_[bucket], {}, stream);
  }
}

void Updater::set_optimizer(size_t group, const Optimizer& optimizer) {
  require(group < groups_.size(), "there is no group ", group, ": the engine has ", groups_.size());
  optimizer.validate();
  require(optimizer.algorithm == groups_[group].algorithm &&
              optimizer.moments() == groups_[group].moments(),
          "group ", group, " cannot change from ", groups_[group].describe(), " to ",
          optimizer.describe(), ": the algorithm, and whether SGD has momentum, are fixed");
  groups_[group] = optimizer;
  groups_changed_ = true;
}

std::string Updater::describe_groups() const {
  std::string text;
  for (const Optimizer& group : groups_) text += cat(text.empty() ? "" : ", ", group.describe());
  return text;
}

void Updater::update(const Verdict* verdict, const double* uses, Stream stream) {
  if (groups_changed_) {
    mesh_.device().upload(device_groups_.data(), std::as_bytes(std::span(groups_)), stream);
    groups_changed_ = false;
  }
  mesh_.kernels().prepare(
      {param_count_, verdict, device_groups_.data<Optimizer>(), group_of_.data<uint32_t>(), uses,
       steps_.data<int64_t>(), coefficients_.data<Coefficients>()},
      stream);
  for (size_t bucket = 0; bucket < updates_.size(); ++bucket) {
    weights_.publish(bucket, stream, [&](const Flats& peers) {
      Update& update = updates_[bucket];
      update.flat_copies = peers;
      if (masters_[bucket].count > 0)
        update.flat_copies.data.push_back(weights_.shard(bucket).data);
      mesh_.kernels().update(update, stream);
    });
  }
}

}  // namespace shardwise
