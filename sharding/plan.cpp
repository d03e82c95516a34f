#include "sharding/plan.hpp"

#include <algorithm>
#include <numeric>

#include "sharding/common_weights.hpp"

namespace shardwise {
namespace {

// One slot is filled while the other is reduced, or used while the other is gathered.
constexpr size_t kRotatingSlots = 2;
constexpr size_t kTransferBytes = size_t{1} << 20;

std::vector<size_t> of_each_unit(const Layout& layout, size_t Unit::*bytes) {
  std::vector<size_t> needs;
  for (const Unit& unit : layout.units()) needs.push_back(unit.*bytes);
  return needs;
}

size_t gradient_slots(const Config& config) {
  return config.keeps_gradients() ? SIZE_MAX : kRotatingSlots;
}

size_t total(const PoolShape& pool) {
  const std::vector<size_t> sizes = pool.sizes();
  return std::accumulate(sizes.begin(), sizes.end(), size_t{0}, plus);
}

// The private memory that stage 2 needs for the buckets that get a gradient before a shared slot is
// free for them: those with a tied weight, or with a rare type that is spread over the model.
size_t early_bytes(const Config& config, const Layout& layout) {
  if (config.keeps_gradients() || !config.keeps_weights()) return 0;
  std::vector<size_t> arrived(layout.units().size());
  size_t bytes = 0;
  size_t next = 0;
  for (const size_t param : config.arrivals()) {
    if (config.params[param].role != Role::kTrained) continue;
    const size_t unit = layout.placement(param).unit;
    if (arrived[unit]++ == 0 && unit >= next + kRotatingSlots) {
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
  sizes.resize(slots);
  if (uniform) sizes.assign(slots, ranked()[0]);
  return sizes;
}

bool has_enclosing_unit(const Config& config) {
  return !config.keeps_weights() && config.reshards.size() > 1 && !config.reshards[0] &&
         std::ranges::count(config.reshards, false) == 1;
}

bool casts_gradients(const Layout& layout) {
  return std::ranges::any_of(layout.buckets(), [](const Bucket& bucket) {
    return bucket.role == Role::kTrained && bucket.wire != bucket.dtype;
  });
}

// A cast and the reduction after it run one behind the other, so they need only one slot.
PoolShape shared_grad_pool(const Config& config, const Layout& layout) {
  return {of_each_unit(layout, &Unit::wire_bytes),
          casts_gradients(layout) ? 1 : gradient_slots(config)};
}

PoolShape private_grad_pool(const Config& config, const Layout& layout) {
  return {of_each_unit(layout, &Unit::gradient_bytes),
          casts_gradients(layout) ? gradient_slots(config) : 0};
}

PoolShape gather_pool(const Config& config, const Layout& layout, bool resharded, bool are_common) {
  std::vector<size_t> needs = of_each_unit(layout, &Unit::bytes);
  const std::vector<bool> in_place = units_in_place(config, layout);
  for (size_t unit = 0; unit < needs.size(); ++unit) {
    if (config.keeps_weights() || config.reshards[unit] != resharded) needs[unit] = 0;
    if (are_common && in_place[unit]) needs[unit] = 0;
  }
  const size_t rotating = config.prefetch ? kRotatingSlots : 1;
  return {.needs = std::move(needs), .slots = resharded ? rotating : SIZE_MAX, .uniform = true};
}

size_t transit_bytes(const Config& config, const Layout& layout) {
  size_t bytes = 0;
  if (!config.move_grads_to_cpu) return bytes;
  for (const Bucket& bucket : layout.buckets()) {
    if (bucket.role != Role::kTrained) continue;
    bytes = std::max(bytes,
                     bucket.count / layout.shard_count() * size_of(config.sum_dtype(bucket.dtype)));
  }
  return bytes;
}

CompressionBuffers::CompressionBuffers(const Config& config, const Layout& layout) {
  const auto fit = [](size_t& bytes, Buffer shape) {
    bytes = std::max(bytes, aligned_bytes(shape));
  };
  const Encoding wire = Encoding::of(config.compress);
  for (const Unit& unit : layout.units()) {
    size_t unit_records = 0;
    for (const UnitBucket& placed : unit.buckets) {
      const Bucket& bucket = layout.buckets()[placed.bucket];
      const size_t shard = layout.shard_length(placed.bucket);
      if (bucket.is_gathered_encoded) {
        unit_records += aligned_bytes(Encoding::of(Codec::kInt8).buffer_for(bucket.count));
        fit(decoded_shard, {nullptr, shard, bucket.dtype});
      }
      if (bucket.role != Role::kTrained) continue;
      if (config.sends_differences()) fit(weight_records, wire.buffer_for(bucket.count));
      if (!config.compresses_for_replicas) continue;
      fit(sum_records, Encoding::of(config.codec_for_replicas()).buffer_for(shard));
    }
    weight_records = std::max(weight_records, unit_records);
  }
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

size_t largest_trained_bucket(const Layout& layout) {
  size_t count = 0;
  for (const Bucket& bucket : layout.buckets()) {
    if (bucket.role == Role::kTrained) count = std::max(count, bucket.count);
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

MemoryUse memory_use(const Config& config, const Layout& layout, const StateTable& table,
                     const InFlight& in_flight) {
  MemoryUse use;
  for (const auto& [name, column] : table.columns()) {
    const bool is_on_host = column.spec.place == StateSpec::Place::kHost;
    size_t& bytes = is_on_host ? use.offloaded : use.*column.spec.reported_as;
    bytes = plus(bytes, Arena::bytes_for(column.shapes));
  }
  size_t& whole_gradients = config.keeps_gradients() ? use.gradients : use.buffers;
  whole_gradients += in_flight.gradients;
  use.buffers += in_flight.gathered + in_flight.transport + transit_bytes(config, layout) +
                 transfer_bytes(layout) + CompressionBuffers(config, layout).total();
  (config.move_grads_to_cpu ? use.offloaded : use.gradients) += in_flight.carries;
  use.idle = in_flight.idle;
  return use;
}

// An enclosing unit takes gradients all through the pass, beside the two slots in rotation.
MemoryUse plan_memory(const Config& config, const Layout& layout, DeviceKind device,
                      int machine_ranks) {
  PoolShape shared_grads = shared_grad_pool(config, layout);
  if (has_enclosing_unit(config) && shared_grads.needs[0] > 0 && !casts_gradients(layout)) {
    ++shared_grads.slots;
  }
  const size_t gradients =
      total(shared_grads) + total(private_grad_pool(config, layout)) + early_bytes(config, layout);
  const bool is_host = device == DeviceKind::kHost;
  const bool shares_shards =
      is_host && layout.shard_count() > 1 && layout.shard_count() <= machine_ranks;
  const EncodedRows addends = EncodedRows::shaped(
      config.machines - 1, largest_trained_bucket(layout) / layout.ranks(), config.compress);
  const InFlight in_flight{.gradients = gradients,
                           .gathered = total(gather_pool(config, layout, true, shares_shards)) +
                                       total(gather_pool(config, layout, false, shares_shards)),
                           .transport = transport_bytes(layout, device) + addends.bytes(),
                           .idle = 0};
  const StateTable table(config, layout);
  MemoryUse use = memory_use(config, layout, table, in_flight);
  if (!config.lends_idle_memory()) return use;
  if (is_host || config.allocator) use.idle = gradients;
  if (shares_shards && layout.shard_count() == layout.ranks()) {
    use.idle += Arena::bytes_for(table.columns()[tensor::kGrad].shapes);
  }
  return use;
}

size_t saved_bytes(const Config& config, const Layout& layout) {
  const StateTable table(config, layout);
  size_t bytes = 0;
  for (size_t param = 0; param < config.params.size(); ++param) {
    if (config.params[param].tie) continue;
    for (const StateSpec& spec : table.specs_of(param)) {
      if (!spec.is_saved) continue;
      bytes = plus(bytes, times(config.params[param].count(), size_of(spec.shown_dtype())));
    }
  }
  return bytes;
}

}  // namespace shardwise
