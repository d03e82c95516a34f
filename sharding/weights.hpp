// The weights that forward and backward passes read.
#pragma once

#include "sharding/arena.hpp"
#include "sharding/mesh.hpp"

namespace shardwise {

class Weights {
 public:
  // Collective.
  Weights(const Config& config, const Layout& layout, const Mesh& mesh);
  // Takes rank 0's values. Collective.
  void initialize(const Config& config, Stream stream);

  Buffer of_param(size_t param) const;
  // This rank's shard of a bucket.
  Buffer shard(size_t bucket) const;

  // Has `write` queue new values for that shard, there and in the buffers that it is given, and
  // then brings every rank's copy up to date. Collective.
  void publish(size_t bucket, Stream stream, const Communicator::WindowUser& write);

  size_t bytes() const { return buckets_.bytes(); }

 private:
  void write_back(size_t bucket, Stream stream);

  const Layout& layout_;
  const Mesh& mesh_;
  Arena buckets_;
  // The caller's tensors in each bucket, if they are to follow the weights.
  std::vector<TensorTable> followers_;
};

}  // namespace shardwise
