#include "sharding/reducer.hpp"

namespace shardwise {

Reducer::Reducer(const Config& config, const Layout& layout, const Mesh& mesh)
    : layout_(layout),
      mesh_(mesh),
      norm_type_(config.norm_type),
      buffers_(layout, mesh.all(), config.keeps_gradients()),
      shards_(mesh.replicas(), layout.buckets().size(),
              [&](size_t bucket) {
                return Buffer{nullptr, layout.buckets()[bucket].count / mesh.shards().size(),
                              Dtype::kF32};
              }),
      ready_(layout.param_count()),
      written_(layout.param_count()),
      ready_counts_(layout.buckets().size()),
      uses_(layout.param_count()),
      handoff_(mesh.device().make_event()),
      stream_(mesh.device().make_stream()) {
  for (size_t bucket = 0; bucket < shards_.size(); ++bucket) {
    const Buffer slice = part_of(shards_[bucket], mesh.replicas().rank(), mesh.replicas().size());
    const auto fragments = layout.fragments(bucket, mesh.all().rank(), mesh.all().size());
    slices_.push_back({table_of(mesh.kernels(), fragments, slice), blocks_});
    blocks_ += mesh.kernels().block_count(slices_.back().table);
  }
  block_norms_ = mesh.device().allocate(blocks_ * sizeof(double));
}

Reducer::Destination Reducer::destination(size_t param, Stream stream) {
  const Placement& place = layout_.placement(param);
  const Destination result{buffers_.open(place.bucket, stream).slice(place.offset, place.count),
                           written_[param]};
  written_[param] = true;
  uses_[param] = 1;
  return result;
}

void Reducer::mark_ready(size_t param, Stream stream) {
  follow(stream);
  ready_[param] = true;
  ++ready_counts_[layout_.placement(param).bucket];
  const std::vector<Bucket>& buckets = layout_.buckets();
  while (next_ < buckets.size() && ready_counts_[next_] == buckets[next_].params.size()) {
    reduce(next_++);
  }
}

void Reducer::end_pass(Stream stream) {
  follow(stream);
  while (next_ < layout_.buckets().size()) reduce(next_++);
  next_ = 0;
  accumulate_ = true;
  std::fill(ready_.begin(), ready_.end(), false);
  std::fill(written_.begin(), written_.end(), false);
  std::fill(ready_counts_.begin(), ready_counts_.end(), 0);
}

void Reducer::forget() {
  accumulate_ = false;
  std::fill(uses_.begin(), uses_.end(), 0);
}

void Reducer::measure(double* norm, Stream stream) {
  mesh_.kernels().fold({norm_type_, block_norms_.data<double>()}, blocks_, norm, stream);
}

void Reducer::reduce(size_t bucket) {
  const Slice& slice = slices_[bucket];
  const std::string label = cat("the reduction of gradient bucket ", bucket);
  buffers_.drain(bucket, stream(), [&](Buffer whole) {
    for (const size_t param : layout_.buckets()[bucket].params) {
      if (written_[param]) continue;
      const Buffer absent =
          whole.slice(layout_.placement(param).offset, layout_.placement(param).count);
      mesh_.device().zero(absent.data, absent.bytes(), stream());
    }
    mesh_.all().with_sources(whole, label, stream(), [&](const Flats& sources) {
      mesh_.replicas().with_destinations(
          shards_[bucket], label, stream(), [&](const Flats& copies) {
            const BlockNorms blocks{norm_type_, block_norms_.data<double>() + slice.first_block};
            mesh_.kernels().reduce({slice.table, sources, {1, accumulate_}, copies, blocks},
                                   stream());
          });
    });
  });
}

}  // namespace shardwise
