// How much memory a layout takes. The engine sizes its buffers with these functions, so a plan
// needs no engine.
#pragma once

#include "core/device.hpp"
#include "sharding/state_table.hpp"

namespace shardwise {

// The size of a Pool when it is made.
struct PoolShape {
  // For each unit, the bytes of the slot that it needs, or 0.
  std::vector<size_t> needs;
  // The number of slots. They are as large as the largest needs or, if `uniform`, all as the very
  // largest.
  size_t slots = 0;
  bool uniform = false;

  // The needs that are not 0, largest first.
  std::vector<size_t> ranked() const;
  // Whether each unit has a slot of its own.
  bool is_permanent() const { return slots >= ranked().size(); }
  std::vector<size_t> sizes() const;
};

// Stage 3: whether unit 0 probably encloses the others, as the only one that stays gathered.
bool has_enclosing_unit(const Config& config);
// Whether gradients travel in another type than they are given in.
bool casts_gradients(const Layout& layout);
// The two pools of whole gradients that GradBuffers describes.
PoolShape shared_grad_pool(const Config& config, const Layout& layout);
PoolShape private_grad_pool(const Config& config, const Layout& layout);
// The pool of whole weights for the units that are resharded after use, or that for the others. If
// the weights `are_common`, most units need no slot.
PoolShape gather_pool(const Config& config, const Layout& layout, bool resharded, bool are_common);

// The device's room for one reduced gradient, when they are offloaded.
size_t transit_bytes(const Config& config, const Layout& layout);
// The buffers that `compress` needs, each for the largest bucket or unit that passes through it.
struct CompressionBuffers {
  CompressionBuffers(const Config& config, const Layout& layout);
  size_t total() const { return weight_records + decoded_shard + sum_records; }

  // The records of a bucket's differences, or at stage 3 of a unit's weights.
  size_t weight_records = 0;
  // At stage 3, a shard of the weights as a gather gives it, for its checksum.
  size_t decoded_shard = 0;
  // A shard of one pass's sums on its way to the replicas.
  size_t sum_records = 0;
};
// The staging buffer through which get and set move a whole tensor.
size_t transfer_bytes(const Layout& layout);
// The elements of the largest bucket whose gradients travel in 16 bits, or 0.
size_t largest_narrow_bucket(const Layout& layout);
// The elements of the largest bucket that has gradients.
size_t largest_trained_bucket(const Layout& layout);
// What the transports of the engine's communicators take on its device.
size_t transport_bytes(const Layout& layout, DeviceKind device, bool is_p2p = false);

// The bytes of the buffers whose size changes during training.
struct InFlight {
  // Whole gradients that wait for their reduction, and whole weights that are gathered.
  size_t gradients;
  size_t gathered;
  size_t transport;
  // As MemoryUse::idle.
  size_t idle;
  // The carries of sums in bf16, which only a step of several passes needs.
  size_t carries = 0;
};

// All that a rank holds. An engine reports this with the sizes that its buffers have now, and
// plan_memory with those that they would reach.
MemoryUse memory_use(const Config& config, const Layout& layout, const StateTable& table,
                     const InFlight& in_flight);
// Each machine has `machine_ranks` consecutive ranks.
MemoryUse plan_memory(const Config& config, const Layout& layout, DeviceKind device,
                      int machine_ranks);
// The bytes of the tensors in a checkpoint, over all ranks.
size_t saved_bytes(const Config& config, const Layout& layout);

}  // namespace shardwise
