// How much memory and traffic a layout takes. The engine sizes its buffers with these functions, so
// a plan needs no engine.
#pragma once

#include "core/device.hpp"
#include "sharding/layout.hpp"

namespace shardwise {

// A Pool as it starts.
struct PoolShape {
  // The bytes that each unit takes of it, or 0.
  std::vector<size_t> needs;
  // Its spaces are as large as the largest needs or, if `uniform`, all as the very largest.
  size_t spaces = 0;
  bool uniform = false;

  // The needs that are not 0, largest first.
  std::vector<size_t> ranked() const;
  // Whether each unit has a space of its own.
  bool is_permanent() const { return spaces >= ranked().size(); }
  std::vector<size_t> sizes() const;
};

// Whether gradients travel in another type than they are given in.
bool casts_gradients(const Layout& layout);
// Where peers read whole gradients, and where they wait if they cannot go there at once.
PoolShape slot_pool(const Config& config, const Layout& layout);
PoolShape landing_pool(const Config& config, const Layout& layout);
// For the units that are resharded after use, or for the others.
PoolShape gather_pool(const Config& config, const Layout& layout, bool resharded);

// The shapes of what a rank holds of a bucket. Each is empty if it holds no such thing.
Buffer held_weights(const Config& config, const Layout& layout, size_t bucket);
Buffer reduced_gradient(const Layout& layout, size_t bucket);
Buffer master_weights(const Config& config, const Layout& layout, size_t bucket);
Buffer moment(const Config& config, const Layout& layout, size_t bucket, int index);
// The weights that an offloaded update casts on the host.
Buffer cast_weights(const Config& config, const Layout& layout, size_t bucket);
Buffer flat_buffers(const Layout& layout, size_t bucket);

// The device's room for one reduced gradient, when they are offloaded.
size_t transit_bytes(const Config& config, const Layout& layout);
// For tensors on their way to or from one rank.
size_t transfer_bytes(const Layout& layout);
// The elements of the largest bucket whose gradients travel in 16 bits, or 0.
size_t largest_narrow_bucket(const Layout& layout);
size_t transport_bytes(const Layout& layout, DeviceKind device, bool is_p2p = false);

// What a rank sends to sum a unit's gradients, and to make a bucket's weights whole.
// NCCL sums 16-bit gradients as fp32.
size_t sent_to_reduce(const Layout& layout, size_t unit, DeviceKind device, bool is_p2p = false);
size_t sent_to_gather(const Layout& layout, size_t bucket);

// As sw_memory_report.
struct MemoryUse {
  size_t weights = 0;
  size_t gradients = 0;
  size_t optimizer = 0;
  size_t buffers = 0;
  size_t offloaded = 0;
};

MemoryUse plan_memory(const Config& config, const Layout& layout, DeviceKind device);
// In a step of one pass.
size_t plan_traffic(const Config& config, const Layout& layout, DeviceKind device);

}  // namespace shardwise
