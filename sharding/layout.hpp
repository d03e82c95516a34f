// Where each parameter lies, and which rank has which part of it: a pure function of the
// configuration and the number of ranks.
#pragma once

#include "sharding/config.hpp"

namespace shardwise {

// A flat buffer of parameters of one type. It splits evenly into a slice for each rank, and into a
// shard for each rank of a shard group.
struct Bucket {
  Dtype dtype = Dtype::kF32;
  size_t count = 0;
  std::vector<size_t> params;
};

// A parameter's place in its bucket.
struct Placement {
  size_t bucket = 0;
  size_t offset = 0;
  size_t count = 0;
};

// The elements of a parameter that lie in one part of its bucket.
struct Fragment {
  size_t param;
  // Within the part.
  size_t offset;
  size_t count;
};

class Layout {
 public:
  // Parameters and slices start at multiples of this many elements.
  static constexpr size_t kAlignment = 64;

  Layout(const Config& config, int ranks);

  // In the order in which a backward pass is expected to complete them.
  const std::vector<Bucket>& buckets() const { return buckets_; }
  const Placement& placement(size_t param) const { return placements_[param]; }
  size_t param_count() const { return placements_.size(); }

  // What is not padding in one of `parts` equal parts of a bucket.
  std::vector<Fragment> fragments(size_t bucket, int part, int parts) const;

 private:
  std::vector<Bucket> buckets_;
  std::vector<Placement> placements_;
};

}  // namespace shardwise
