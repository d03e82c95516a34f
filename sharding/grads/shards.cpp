#include "sharding/grads/shards.hpp"

namespace shardwise {

GradShards::GradShards(const EngineContext& context)
    : s_(context),
      shards_(s_.arena(
          s_.config.move_grads_to_cpu ? local(s_.device(), true) : shared(s_.mesh.replicas()),
          [&](size_t bucket) { return reduced_gradient(s_.layout, bucket); })),
      transit_(shared(s_.mesh.replicas()), 1,
               [&](size_t) {
                 return Buffer{nullptr, transit_bytes(s_.config, s_.layout)};
               }),
      started_(s_.bucket_count()) {
  const Communicator& all = s_.mesh.all();
  for (size_t bucket = 0; bucket < s_.bucket_count(); ++bucket) {
    slices_.push_back(table_of(s_.kernels(), s_.layout.fragments(bucket, all.rank(), all.size()),
                               own_slice(on_device(bucket))));
    first_blocks_.push_back(first_blocks_.back() + s_.kernels().block_count(slices_.back()));
  }
  norms_ = s_.device().allocate(first_blocks_.back() * sizeof(double));
}

Buffer GradShards::on_device(size_t bucket) const {
  Buffer sum = shards_[bucket];
  if (s_.config.move_grads_to_cpu) sum.data = transit_[0].data;
  return sum;
}

Buffer GradShards::own_slice(Buffer shard) const {
  return part_of(shard, s_.mesh.replicas().rank(), s_.mesh.replicas().size());
}

void GradShards::add(size_t bucket, Buffer whole, const std::string& label) {
  const Stream stream = s_.mesh.stream();
  const Buffer sum = on_device(bucket);
  const bool accumulate = started_[bucket];
  if (accumulate) copy_across(bucket, own_slice(sum), own_slice(shards_[bucket]));
  s_.mesh.all().with_sources(whole, label, stream, [&](const PeerBuffers& sources) {
    s_.mesh.replicas().with_destinations(sum, label, stream, [&](const PeerBuffers& copies) {
      const BlockNorms blocks{s_.config.norm_type, norms(bucket)};
      s_.kernels().reduce(
          {slices_[bucket], in_rank_order(sources), {1, accumulate}, copies, blocks}, stream);
    });
  });
  copy_across(bucket, shards_[bucket], sum);
  started_[bucket] = true;
}

// With hybrid sharding a window lists the ranks by their slices.
PeerBuffers GradShards::in_rank_order(const PeerBuffers& sources) const {
  PeerBuffers ordered = sources;
  if (std::ssize(sources.data) != s_.layout.ranks()) return ordered;
  for (int rank = 0; rank < s_.layout.ranks(); ++rank) {
    ordered.data[rank] = sources.data[s_.mesh.slice_of(rank)];
  }
  return ordered;
}

void GradShards::copy_across(size_t bucket, Buffer to, Buffer from) {
  if (!s_.config.move_grads_to_cpu) return;
  s_.profiler.measure(Activity::kOffload, bucket, to.bytes(), s_.mesh.stream(),
                      [&] { s_.device().copy(to.data, from.data, to.bytes(), s_.mesh.stream()); });
}

void GradShards::measure(double* norm, Stream stream) {
  for (size_t bucket = 0; bucket < started_.size(); ++bucket) {
    if (started_[bucket]) continue;
    s_.device().zero(norms(bucket), (norms(bucket + 1) - norms(bucket)) * sizeof(double), stream);
    s_.device().zero(shards_[bucket].data, shards_[bucket].bytes(), stream);
  }
  s_.kernels().fold({s_.config.norm_type, norms(0)}, first_blocks_.back(), norm, stream);
}

void GradShards::count_memory(MemoryUse& use) const {
  (s_.config.move_grads_to_cpu ? use.offloaded : use.gradients) += shards_.bytes();
  use.buffers += transit_.bytes();
}

}  // namespace shardwise
