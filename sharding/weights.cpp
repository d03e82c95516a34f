#include "sharding/weights.hpp"

namespace shardwise {

Weights::Weights(const Config& config, const Layout& layout, const Mesh& mesh)
    : layout_(layout),
      mesh_(mesh),
      buckets_(mesh.shards(), layout.buckets().size(), [&](size_t bucket) {
        return Buffer{nullptr, layout.buckets()[bucket].count, layout.buckets()[bucket].dtype};
      }) {
  if (!config.write_back) return;
  for (const Bucket& bucket : layout.buckets()) {
    std::vector<TableEntry> entries;
    for (const size_t param : bucket.params) {
      const Placement& place = layout.placement(param);
      entries.push_back({{config.params[param].data, place.count, bucket.dtype}, place.offset});
    }
    followers_.push_back(mesh.kernels().make_table(std::move(entries)));
  }
}

void Weights::initialize(const Config& config, Stream stream) {
  for (size_t param = 0; mesh_.all().rank() == 0 && param < config.params.size(); ++param) {
    const Buffer own = of_param(param);
    const void* given = config.params[param].data;
    if (given != nullptr) mesh_.device().copy(own.data, given, own.bytes(), stream);
  }
  for (size_t bucket = 0; bucket < buckets_.size(); ++bucket) {
    mesh_.all().run(broadcast_in_place(buckets_[bucket], 0, "the broadcast of initial weights"),
                    stream);
    write_back(bucket, stream);
  }
}

Buffer Weights::of_param(size_t param) const {
  const Placement& place = layout_.placement(param);
  return buckets_[place.bucket].slice(place.offset, place.count);
}

Buffer Weights::shard(size_t bucket) const {
  return part_of(buckets_[bucket], mesh_.shards().rank(), mesh_.shards().size());
}

void Weights::publish(size_t bucket, Stream stream, const Communicator::WindowUser& write) {
  mesh_.shards().with_destinations(buckets_[bucket], cat("the update of bucket ", bucket), stream,
                                   write);
  write_back(bucket, stream);
}

void Weights::write_back(size_t bucket, Stream stream) {
  if (followers_.empty()) return;
  const Buffer flat = buckets_[bucket];
  mesh_.kernels().reduce({followers_[bucket], {{flat.data}, flat.dtype}}, stream);
}

}  // namespace shardwise
