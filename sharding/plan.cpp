#include "sharding/plan.hpp"

#include <algorithm>
#include <numeric>

#include "comm/communicator.hpp"

namespace shardwise {
namespace {

// One is filled while the other is reduced, or used while the other is gathered.
constexpr size_t kRotatingSpaces = 2;
constexpr size_t kTransferBytes = size_t{1} << 20;

std::vector<size_t> of_each_unit(const Layout& layout, size_t Unit::*bytes) {
  std::vector<size_t> needs;
  for (const Unit& unit : layout.units()) needs.push_back(unit.*bytes);
  return needs;
}

size_t gradient_spaces(const Config& config) {
  return config.keeps_gradients() ? SIZE_MAX : kRotatingSpaces;
}

Buffer fp32_shard(const Layout& layout, size_t bucket, bool needed) {
  needed &= layout.buckets()[bucket].role == Role::kTrained;
  return {nullptr, needed ? layout.shard_length(bucket) : 0, Dtype::kF32};
}

size_t total(const PoolShape& pool) {
  const std::vector<size_t> sizes = pool.sizes();
  return std::accumulate(sizes.begin(), sizes.end(), size_t{0}, plus);
}

// Of the buckets that get a gradient before a slot is free for them: those with a tied weight, or
// with a rare type that is spread over the model.
size_t early_bytes(const Config& config, const Layout& layout) {
  if (config.keeps_gradients() || !config.keeps_weights()) return 0;
  std::vector<size_t> arrived(layout.units().size());
  size_t bytes = 0;
  size_t next = 0;
  for (const size_t param : config.arrivals()) {
    if (config.params[param].role != Role::kTrained) continue;
    const size_t unit = layout.placement(param).unit;
    if (arrived[unit]++ == 0 && unit >= next + kRotatingSpaces) {
      bytes += layout.units()[unit].gradient_bytes;
    }
    while (next < arrived.size() && arrived[next] == layout.units()[next].params.size()) ++next;
  }
  return bytes;
}

}  // namespace

std::vector<size_t> PoolShape::ranked() const {
  std::vector<size_t> sizes = needs;
  std::erase(sizes, 0);
  std::sort(sizes.rbegin(), sizes.rend());
  return sizes;
}

std::vector<size_t> PoolShape::sizes() const {
  if (is_permanent()) return needs;
  std::vector<size_t> sizes = ranked();
  sizes.resize(spaces);
  if (uniform) sizes.assign(spaces, ranked()[0]);
  return sizes;
}

bool casts_gradients(const Layout& layout) {
  return std::any_of(layout.buckets().begin(), layout.buckets().end(), [](const Bucket& bucket) {
    return bucket.role == Role::kTrained && bucket.wire != bucket.dtype;
  });
}

// A cast and the reduction after it run one behind the other, so they need only one slot.
PoolShape slot_pool(const Config& config, const Layout& layout) {
  return {of_each_unit(layout, &Unit::wire_bytes),
          casts_gradients(layout) ? 1 : gradient_spaces(config)};
}

PoolShape landing_pool(const Config& config, const Layout& layout) {
  return {of_each_unit(layout, &Unit::gradient_bytes),
          casts_gradients(layout) ? gradient_spaces(config) : 0};
}

PoolShape gather_pool(const Config& config, const Layout& layout, bool resharded) {
  std::vector<size_t> needs = of_each_unit(layout, &Unit::bytes);
  for (size_t unit = 0; unit < needs.size(); ++unit) {
    if (config.keeps_weights() || config.reshards[unit] != resharded) needs[unit] = 0;
  }
  return {std::move(needs), !resharded ? SIZE_MAX : config.prefetch ? kRotatingSpaces : 1, true};
}

Buffer held_weights(const Config& config, const Layout& layout, size_t bucket) {
  const Bucket& shape = layout.buckets()[bucket];
  const size_t count = config.keeps_weights() ? shape.count : layout.shard_length(bucket);
  return {nullptr, shape.role == Role::kBuffer ? 0 : count, shape.dtype};
}

Buffer reduced_gradient(const Layout& layout, size_t bucket) {
  return fp32_shard(layout, bucket, true);
}

// On the device, fp32 weights are their own master.
Buffer master_weights(const Config& config, const Layout& layout, size_t bucket) {
  const Bucket& shape = layout.buckets()[bucket];
  const bool is_apart = config.move_params_to_cpu || shape.dtype != Dtype::kF32;
  return {nullptr, shape.has_master && is_apart ? layout.shard_length(bucket) : 0, Dtype::kF32};
}

Buffer moment(const Config& config, const Layout& layout, size_t bucket, int index) {
  const std::vector<size_t>& params = layout.buckets()[bucket].params;
  return fp32_shard(layout, bucket, std::any_of(params.begin(), params.end(), [&](size_t param) {
                      return config.groups[config.params[param].group].moments() > index;
                    }));
}

Buffer cast_weights(const Config& config, const Layout& layout, size_t bucket) {
  const Dtype dtype = layout.buckets()[bucket].dtype;
  const bool needed = config.move_params_to_cpu && dtype != Dtype::kF32;
  return {nullptr, fp32_shard(layout, bucket, needed).count, dtype};
}

Buffer flat_buffers(const Layout& layout, size_t bucket) {
  const Bucket& shape = layout.buckets()[bucket];
  return shape.role == Role::kBuffer ? shape.at(nullptr) : Buffer{};
}

size_t transit_bytes(const Config& config, const Layout& layout) {
  size_t bytes = 0;
  for (size_t bucket = 0; config.move_grads_to_cpu && bucket < layout.buckets().size(); ++bucket) {
    bytes = std::max(bytes, reduced_gradient(layout, bucket).bytes());
  }
  return bytes;
}

size_t transfer_bytes(const Layout& layout) {
  size_t count = 1;
  for (size_t param = 0; param < layout.param_count(); ++param) {
    count = std::max(count, layout.placement(param).count);
  }
  return std::min(kTransferBytes, round_up(count * sizeof(double), Device::kAlignment));
}

size_t largest_narrow_bucket(const Layout& layout) {
  size_t count = 0;
  for (const Bucket& bucket : layout.buckets()) {
    const bool is_narrow = bucket.role == Role::kTrained && size_of(bucket.wire) == 2;
    if (is_narrow) count = std::max(count, bucket.count);
  }
  return count;
}

size_t transport_bytes(const Layout& layout, DeviceKind device, bool is_p2p) {
  const size_t bytes =
      transport_bytes(device, is_p2p, layout.ranks(), largest_narrow_bucket(layout));
  const int replicas = layout.ranks() / layout.shard_count();
  if (replicas == 1 || layout.shard_count() == 1) return bytes;
  return bytes + transport_bytes(device, is_p2p, replicas) +
         transport_bytes(device, is_p2p, layout.shard_count());
}

size_t sent_to_reduce(const Layout& layout, size_t unit, DeviceKind device, bool is_p2p) {
  const bool is_widened = device == DeviceKind::kCuda && !is_p2p;
  const size_t other_replicas = layout.ranks() / layout.shard_count() - 1;
  size_t bytes = 0;
  for (const Member& member : layout.units()[unit].trained()) {
    const Bucket& bucket = layout.buckets()[member.bucket];
    const size_t width = is_widened ? sizeof(float) : size_of(bucket.wire);
    bytes += bucket.count / layout.ranks() *
             (width * (layout.ranks() - 1) + sizeof(float) * other_replicas);
  }
  return bytes;
}

size_t sent_to_gather(const Layout& layout, size_t bucket) {
  return layout.shard_length(bucket) * size_of(layout.buckets()[bucket].dtype) *
         (layout.shard_count() - 1);
}

MemoryUse plan_memory(const Config& config, const Layout& layout, DeviceKind device) {
  MemoryUse use;
  const auto add = [](size_t& bytes, Buffer shape) {
    bytes = plus(bytes, round_up(shape.bytes(), Device::kAlignment));
  };
  size_t& optimizer = config.move_params_to_cpu ? use.offloaded : use.optimizer;
  for (size_t bucket = 0; bucket < layout.buckets().size(); ++bucket) {
    add(use.weights, held_weights(config, layout, bucket));
    if (!config.move_grads_to_cpu) add(use.gradients, reduced_gradient(layout, bucket));
    if (config.move_params_to_cpu) add(use.offloaded, reduced_gradient(layout, bucket));
    add(optimizer, master_weights(config, layout, bucket));
    for (const int index : {0, 1}) add(optimizer, moment(config, layout, bucket, index));
    add(use.offloaded, cast_weights(config, layout, bucket));
    add(use.buffers, flat_buffers(layout, bucket));
  }
  (config.keeps_gradients() ? use.gradients : use.buffers) +=
      total(slot_pool(config, layout)) + total(landing_pool(config, layout));
  use.buffers += early_bytes(config, layout) + total(gather_pool(config, layout, true)) +
                 total(gather_pool(config, layout, false)) + transit_bytes(config, layout) +
                 transfer_bytes(layout) + transport_bytes(layout, device);
  return use;
}

size_t plan_traffic(const Config& config, const Layout& layout, DeviceKind device) {
  size_t bytes = 0;
  for (size_t index = 0; index < layout.units().size(); ++index) {
    const Unit& unit = layout.units()[index];
    size_t gathers = unit.trained_members > 0 ? 1 : 0;
    if (!config.keeps_weights()) {
      // Prefetch keeps the last unit of the forward pass for the backward pass.
      const bool stays = config.prefetch && index + 1 == layout.units().size();
      gathers = config.inference || stays || !config.reshards[index] ? 1 : 2;
    }
    bytes = plus(bytes, sent_to_reduce(layout, index, device));
    for (const Member& member : unit.members) {
      bytes = plus(bytes, gathers * sent_to_gather(layout, member.bucket));
    }
  }
  return bytes;
}

}  // namespace shardwise
