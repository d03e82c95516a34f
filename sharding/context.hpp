// What every part of an engine works with.
#pragma once

#include "sharding/plan.hpp"
#include "sharding/profiler.hpp"
#include "sharding/transient_memory.hpp"

namespace shardwise {

struct EngineContext {
  const Config& config;
  const Layout& layout;
  const Mesh& mesh;
  Profiler& profiler;
  TransientMemory& passing;

  Device& device() const { return mesh.device(); }
  Kernels& kernels() const { return mesh.kernels(); }
  size_t bucket_count() const { return layout.buckets().size(); }

  // A buffer for each bucket.
  Arena arena(const Source& source, const std::function<Buffer(size_t bucket)>& shape) const {
    return {source, bucket_count(), shape};
  }
  // What this rank's shard has of a parameter, or of a whole bucket.
  Fragment fragment(size_t param) const {
    return layout.fragment(param, mesh.shards().rank(), mesh.shards().size());
  }
  std::vector<Fragment> fragments(size_t bucket) const {
    return layout.fragments(bucket, mesh.shards().rank(), mesh.shards().size());
  }
  // Marks memory that nothing may read any more. All ones is a NaN of every type.
  void poison(void* data, size_t bytes, Stream stream) const {
    if (config.poison) device().fill(data, 0xFF, bytes, stream);
  }
};

}  // namespace shardwise
