// Counts the slices that each reduce-scatter and all-gather of a step sends.
#include "sharding/traffic.hpp"

#include "comm/nccl/memory.hpp"

namespace shardwise {

Traffic::Traffic(const Config& config, const Layout& layout, DeviceKind device, bool is_p2p,
                 int machine_ranks)
    : config_(config),
      layout_(layout),
      is_nccl_(device == DeviceKind::kCuda && !is_p2p),
      machine_ranks_(machine_ranks) {
  const int group = layout.shard_count();
  require(group % machine_ranks == 0 || machine_ranks % group == 0, "with shard groups of ", group,
          " ranks, machines of ", machine_ranks, " would differ in what they send");
}

// Returns how many slices leave a machine when groups of `group_ranks`, each with `local_ranks` on
// it, all run a reduce-scatter or an all-gather. With two levels a machine sends one for each rank
// of the group that is elsewhere. One ring of NCCL's passes all slices but one over every link.
size_t Traffic::slices_sent(int group_ranks, int local_ranks) const {
  if (local_ranks == group_ranks) return 0;
  const size_t groups = machine_ranks_ / local_ranks;
  const bool is_ring = is_nccl_ && !nccl::has_two_levels(group_ranks / local_ranks, local_ranks);
  return groups * (group_ranks - (is_ring ? 1 : local_ranks));
}

// 16-bit gradients travel as fp32 over NCCL, and once a machine has added its ranks' together.
// Compressed ones always take two levels, and only the one across is encoded.
size_t Traffic::to_sum(const Bucket& bucket) const {
  const size_t ranks = layout_.ranks();
  const size_t slice = bucket.count / ranks;
  const size_t exact =
      slice * (is_nccl_ || machine_ranks_ > 1 ? sizeof(float) : size_of(bucket.wire));
  if (config_.compress == Codec::kNone) return exact * slices_sent(layout_.ranks(), machine_ranks_);
  const size_t local = config_.machine_ranks;
  const size_t across = (ranks - local) * Encoding::of(config_.compress).buffer_for(slice).bytes();
  return machine_ranks_ > 1 ? across : (across + (local - 1) * ranks * exact) / local;
}

// All ranks sum a slice each, and the replicas of a shard then gather their slices.
size_t Traffic::to_reduce(size_t unit) const {
  const size_t to_replicas = slices_sent(layout_.ranks() / layout_.shard_count(),
                                         std::max(1, machine_ranks_ / layout_.shard_count()));
  size_t bytes = 0;
  for (const UnitBucket& placed : layout_.units()[unit].trained()) {
    const Bucket& bucket = layout_.buckets()[placed.bucket];
    const Encoding sums{config_.sum_dtype(bucket.dtype), config_.codec_for_replicas()};
    bytes += to_sum(bucket) + to_replicas * sums.buffer_for(bucket.count / layout_.ranks()).bytes();
  }
  return bytes;
}

size_t Traffic::to_gather(size_t bucket) const {
  Encoding weights{layout_.buckets()[bucket].dtype};
  if (config_.sends_differences()) weights.codec = config_.compress;
  if (layout_.buckets()[bucket].is_gathered_encoded) weights.codec = Codec::kInt8;
  const int group = layout_.shard_count();
  return weights.buffer_for(layout_.shard_length(bucket)).bytes() *
         slices_sent(group, std::min(group, machine_ranks_));
}

size_t Traffic::in_a_step() const {
  size_t bytes = 0;
  for (size_t index = 0; index < layout_.units().size(); ++index) {
    const Unit& unit = layout_.units()[index];
    size_t gathers = unit.trained_buckets > 0 ? 1 : 0;
    if (!config_.keeps_weights()) {
      // Prefetch keeps the last unit of the forward pass for the backward pass.
      const bool stays = config_.prefetch && index + 1 == layout_.units().size();
      gathers = config_.inference || stays || !config_.reshards[index] ? 1 : 2;
    }
    bytes = plus(bytes, to_reduce(index));
    for (const UnitBucket& placed : unit.buckets) {
      bytes = plus(bytes, gathers * to_gather(placed.bucket));
    }
  }
  return bytes;
}

}  // namespace shardwise
