// Where each parameter lies, and which rank has which part of it: a pure function of the
// configuration and the number of ranks.
#pragma once

#include <span>

#include "core/device.hpp"
#include "sharding/config.hpp"

namespace shardwise {

// The room that a buffer takes when the next one must start at an aligned address.
inline size_t aligned_bytes(Buffer shape) { return round_up(shape.bytes(), Device::kAlignment); }

// A flat buffer of parameters of one type and role. It splits evenly into a slice for each rank,
// and into a shard for each rank of a shard group.
struct Bucket {
  Dtype dtype = Dtype::kF32;
  Role role = Role::kTrained;
  // As Param::has_master, for all of its parameters.
  bool has_master = true;
  // As Config::gathers_encoded, likewise.
  bool is_gathered_encoded = false;
  // The type in which its gradients travel.
  Dtype wire = Dtype::kF32;
  size_t count = 0;
  // Its parameters. Of those that are tied, it lists only the owner.
  std::vector<size_t> params;

  Buffer at(void* data) const { return {data, count, dtype}; }
  Buffer on_wire(void* data) const { return {data, count, wire}; }
};

// A bucket's place in a unit, in bytes. Its gradients lie where its weights do, until they are cast
// for the wire.
struct UnitBucket {
  size_t bucket;
  size_t offset;
  size_t wire_offset;
};

// Buckets that are gathered and reduced together. With whole weights each bucket is a unit.
// Otherwise these are the caller's units, and weights that several of them use are a bucket in
// each.
struct Unit {
  // The trained ones come first.
  std::vector<UnitBucket> buckets;
  size_t trained_buckets = 0;
  // Its trained parameters, under all their names.
  std::vector<size_t> params;
  // The size of its weights, of its gradients, and of those in the type of the wire.
  size_t bytes = 0;
  size_t gradient_bytes = 0;
  size_t wire_bytes = 0;

  std::span<const UnitBucket> trained() const { return std::span(buckets).first(trained_buckets); }
};

// Where a parameter lies in its bucket and in its unit.
struct Placement {
  size_t bucket = 0;
  // In elements, within the bucket.
  size_t offset = 0;
  size_t count = 0;
  // The rest is not for buffers, which are in no unit. The offset is in bytes.
  size_t unit = 0;
  size_t unit_offset = 0;
  // The first parameter of this unit that is tied to this one, or else this one.
  size_t first_alias = 0;
};

// The elements of a parameter that lie in one part of its bucket.
struct Fragment {
  size_t param;
  // Within the part.
  size_t offset;
  size_t count;
  // Within the parameter.
  size_t first;
};

class Layout {
 public:
  // Parameters and slices start at multiples of this many elements.
  static constexpr size_t kAlignment = kBlockSize;

  // `config` is complete.
  Layout(const Config& config, int ranks);

  int ranks() const { return ranks_; }
  int shard_count() const { return shard_count_; }
  // With whole weights, the trained ones come first, in the order in which a backward pass is
  // expected to complete them.
  const std::vector<Bucket>& buckets() const { return buckets_; }
  const std::vector<Unit>& units() const { return units_; }
  const Placement& placement(size_t param) const { return placements_[param]; }
  size_t param_count() const { return placements_.size(); }
  size_t shard_length(size_t bucket) const { return buckets_[bucket].count / shard_count_; }

  // What a parameter has in one of `parts` equal parts of its bucket. It may be nothing.
  Fragment fragment(size_t param, int part, int parts) const;
  // What is not padding in such a part.
  std::vector<Fragment> fragments(size_t bucket, int part, int parts) const;

 private:
  void group_by_size(const Config& config, Role role, bool has_master);
  void group_by_units(const Config& config);
  void place_in_buckets(const Config& config);
  void place_in_units(const Config& config);

  int ranks_;
  int shard_count_;
  std::vector<Bucket> buckets_;
  std::vector<Unit> units_;
  std::vector<Placement> placements_;
};

}  // namespace shardwise
