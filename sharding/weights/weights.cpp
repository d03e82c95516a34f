#include "sharding/weights/weights.hpp"

namespace shardwise {

Weights::Weights(const EngineContext& context)
    : s_(context),
      buckets_(s_.arena(shared(s_.mesh.shards()),
                        [&](size_t bucket) { return held_weights(s_.config, s_.layout, bucket); })),
      flat_buffers_(s_.arena(local(s_.device()),
                             [&](size_t bucket) { return flat_buffers(s_.layout, bucket); })),
      followers_(s_.bucket_count()) {
  for (size_t bucket = 0; bucket < followers_.size(); ++bucket) {
    if (!s_.config.write_back && flat_buffers_[bucket].count == 0) continue;
    followers_[bucket] = callers_tensors(s_.kernels(), s_.config, s_.layout, bucket);
  }
}

Buffer Weights::shard(size_t bucket) const {
  if (!s_.config.keeps_weights()) return held(bucket);
  return part_of(held(bucket), s_.mesh.shards().rank(), s_.mesh.shards().size());
}

void Weights::gather(std::span<const Member> members, void* whole, const std::string& label,
                     Stream stream) {
  std::vector<Collective> calls;
  for (const Member& member : members) {
    const Buffer own = shard(member.bucket);
    if (own.count == 0) continue;
    calls.push_back({{Kind::kAllGather, own.dtype, Op::kSum, 0, own.count},
                     own.data,
                     element(whole, member.offset, Dtype::kU8),
                     label});
  }
  if (!calls.empty()) s_.mesh.shards().gather(calls, stream);
}

void Weights::adopt(size_t bucket, void* whole, Stream stream) {
  const Buffer values = s_.layout.buckets()[bucket].at(whole);
  s_.mesh.all().run(broadcast_in_place(values, 0, cat("the change of bucket ", bucket)), stream);
  const Buffer own = part_of(values, s_.mesh.shards().rank(), s_.mesh.shards().size());
  s_.device().copy(shard(bucket).data, own.data, own.bytes(), stream);
  write_back(bucket, values, stream);
}

// Where the kernel cannot write to the peers itself, an all-gather must follow it. That goes on the
// engine's stream, and so runs beside the kernel of the next bucket.
bool Weights::gathers_in_background() const {
  const Communicator& shards = s_.mesh.shards();
  return s_.config.keeps_weights() && shards.size() > 1 && shards.has_local_windows();
}

Stream Weights::publish(size_t bucket, Stream stream, const Communicator::WindowUser& write) {
  const PeerBuffers no_peers{{}, held(bucket).dtype};
  // No peer reads a shard except in a gather, and those are over.
  if (!s_.config.keeps_weights()) {
    write(no_peers);
    return stream;
  }
  Communicator& shards = s_.mesh.shards();
  const std::string label = cat("the update of bucket ", bucket);
  if (gathers_in_background()) {
    write(no_peers);
    s_.mesh.follow(stream);
    stream = s_.mesh.stream();
    shards.run(all_gather_in_place(held(bucket), shards.rank(), shards.size(), label), stream);
  } else {
    shards.with_destinations(held(bucket), label, stream, write);
  }
  write_back(bucket, held(bucket), stream);
  return stream;
}

void Weights::finish_publishing(Stream stream) {
  if (gathers_in_background()) s_.mesh.lead(stream);
}

void Weights::publish(size_t bucket, ConstBuffer values, Stream stream) {
  const Buffer own = shard(bucket);
  if (values.dtype == own.dtype) {
    s_.device().copy(own.data, values.data, own.bytes(), stream);
  } else {
    s_.kernels().convert(values, own, {}, stream);
  }
  publish(bucket, stream, [&](const PeerBuffers& peers) {
    for (void* peer : peers.data) s_.device().copy(peer, own.data, own.bytes(), stream);
  });
}

void Weights::sync_buffers(Stream stream) {
  for (size_t bucket = 0; bucket < flat_buffers_.size(); ++bucket) {
    const Buffer flat = flat_buffers_[bucket];
    if (flat.count == 0) continue;
    if (s_.mesh.rank() == 0) s_.kernels().flatten(followers_[bucket], flat, 1, {}, stream);
    s_.mesh.all().run(broadcast_in_place(flat, 0, "sw_engine_sync_buffers"), stream);
    if (s_.mesh.rank() != 0) write_back(bucket, flat, stream);
  }
}

void Weights::write_back(size_t bucket, Buffer from, Stream stream) {
  if (followers_[bucket].entries().empty()) return;
  s_.kernels().reduce({followers_[bucket], {{from.data}, from.dtype}}, stream);
}

void Weights::count_memory(MemoryUse& use) const {
  use.weights += buckets_.bytes();
  use.buffers += flat_buffers_.bytes();
}

}  // namespace shardwise
