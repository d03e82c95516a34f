#include "sharding/layout.hpp"

#include <algorithm>
#include <map>
#include <set>

#include "kernels/buckets.hpp"

namespace shardwise {

Layout::Layout(const Config& config, int ranks)
    : ranks_(ranks), shard_count_(config.shard_count(ranks)), placements_(config.params.size()) {
  if (config.keeps_weights()) {
    group_by_size(config, Role::kTrained, /*has_master=*/true);
    group_by_size(config, Role::kFrozen, /*has_master=*/true);
    group_by_size(config, Role::kFrozen, /*has_master=*/false);
  } else {
    group_by_units(config);
  }
  units_.resize(config.keeps_weights() ? buckets_.size() : config.unit_count());
  group_by_size(config, Role::kBuffer, /*has_master=*/false);
  place_in_buckets(config);
  place_in_units(config);
}

// Fills buckets of at most `bucket_bytes` with the parameters of one role, in the order in which
// their gradients are expected, and sorts the buckets by when they will be complete.
void Layout::group_by_size(const Config& config, Role role, bool has_master) {
  // A tied weight is complete when the last of its names is.
  const std::vector<size_t> arrivals = config.arrivals();
  std::vector<size_t> turn(arrivals.size());
  for (size_t i = 0; i < arrivals.size(); ++i) turn[config.owner(arrivals[i])] = i;

  std::vector<size_t> grouped;
  std::vector<Buffer> shapes;
  for (size_t i = 0; i < arrivals.size(); ++i) {
    const size_t owner = config.owner(arrivals[i]);
    const Param& param = config.params[owner];
    if (turn[owner] != i || param.role != role || param.has_master() != has_master) continue;
    grouped.push_back(owner);
    shapes.push_back({nullptr, param.count(), param.dtype()});
  }
  const std::vector<size_t> assigned = assign_buckets(shapes, config.bucket_bytes);
  const size_t first = buckets_.size();
  for (size_t i = 0; i < grouped.size(); ++i) {
    if (first + assigned[i] == buckets_.size()) buckets_.emplace_back();
    buckets_[first + assigned[i]].params.push_back(grouped[i]);
  }
  std::sort(buckets_.begin() + first, buckets_.end(), [&](const Bucket& a, const Bucket& b) {
    return turn[a.params.back()] < turn[b.params.back()];
  });
}

// Parameters share a bucket if the same units use them and they are stored alike. So weights that
// are tied across units get a bucket of their own, which belongs to each of those units.
void Layout::group_by_units(const Config& config) {
  std::vector<std::set<size_t>> users(config.params.size());
  for (size_t i = 0; i < users.size(); ++i) users[config.owner(i)].insert(config.params[i].unit);

  std::map<std::tuple<std::set<size_t>, Role, bool, Dtype, bool>, std::vector<size_t>> alike;
  for (size_t i = 0; i < users.size(); ++i) {
    const Param& param = config.params[i];
    if (param.tie || param.role == Role::kBuffer) continue;
    alike[{std::move(users[i]), param.role, param.has_master(), param.dtype(),
           config.gathers_encoded(param)}]
        .push_back(i);
  }
  for (auto& [key, params] : alike) buckets_.push_back({.params = std::move(params)});
}

void Layout::place_in_buckets(const Config& config) {
  for (size_t index = 0; index < buckets_.size(); ++index) {
    Bucket& bucket = buckets_[index];
    bucket.dtype = config.params[bucket.params[0]].dtype();
    bucket.has_master = config.params[bucket.params[0]].has_master();
    bucket.is_gathered_encoded = config.gathers_encoded(config.params[bucket.params[0]]);
    bucket.role = config.params[bucket.params[0]].role;
    bucket.wire = config.wire_dtype.value_or(bucket.dtype);
    for (const size_t param : bucket.params) {
      const size_t count = config.params[param].count();
      placements_[param] = {index, bucket.count, count};
      bucket.count = plus(bucket.count, round_up(count, kAlignment));
    }
    const size_t parts = bucket.role == Role::kBuffer ? 1 : ranks_;
    bucket.count = round_up(std::max<size_t>(bucket.count, 1), kAlignment * parts);
  }
}

// Lays out each unit's buckets one after another, the trained ones first, so that its gradients
// fill the start of a buffer with the layout of its weights.
void Layout::place_in_units(const Config& config) {
  using InUnit = std::pair<size_t, size_t>;
  std::map<InUnit, size_t> bucket_offsets;
  std::map<InUnit, size_t> first_aliases;
  for (size_t i = 0; i < placements_.size(); ++i) placements_[i] = placements_[config.owner(i)];
  for (const Role role : {Role::kTrained, Role::kFrozen}) {
    for (size_t i = 0; i < placements_.size(); ++i) {
      if (config.params[i].role != role) continue;
      Placement& place = placements_[i];
      const Bucket& bucket = buckets_[place.bucket];
      place.unit = config.keeps_weights() ? place.bucket : config.params[i].unit;
      Unit& unit = units_[place.unit];
      const auto [offset, is_new] =
          bucket_offsets.try_emplace({place.unit, place.bucket}, unit.bytes);
      if (is_new) {
        unit.buckets.push_back({place.bucket, unit.bytes, unit.wire_bytes});
        unit.bytes = plus(unit.bytes, aligned_bytes(bucket.at(nullptr)));
      }
      place.unit_offset = offset->second + place.offset * size_of(bucket.dtype);
      place.first_alias = first_aliases.try_emplace({place.unit, config.owner(i)}, i).first->second;
      if (role != Role::kTrained) continue;
      if (is_new) unit.wire_bytes = plus(unit.wire_bytes, aligned_bytes(bucket.on_wire(nullptr)));
      unit.params.push_back(i);
      unit.trained_buckets = unit.buckets.size();
      unit.gradient_bytes = unit.bytes;
    }
  }
}

Fragment Layout::fragment(size_t param, int part, int parts) const {
  const Placement& place = placements_[param];
  const size_t length = buckets_[place.bucket].count / parts;
  const size_t begin = part * length;
  const size_t first = std::max(place.offset, begin);
  const size_t end = std::min(place.offset + place.count, begin + length);
  if (first >= end) return {param, 0, 0, place.offset < begin ? place.count : 0};
  return {param, first - begin, end - first, first - place.offset};
}

std::vector<Fragment> Layout::fragments(size_t bucket, int part, int parts) const {
  std::vector<Fragment> found;
  for (const size_t param : buckets_[bucket].params) {
    if (const Fragment next = fragment(param, part, parts); next.count > 0) found.push_back(next);
  }
  return found;
}

}  // namespace shardwise
