#include "sharding/grads/local_sums.hpp"

namespace shardwise {

bool LocalSums::is_needed(size_t unit) const {
  return std::ranges::any_of(ctx_.layout.units()[unit].trained(), [&](const UnitBucket& placed) {
    return ctx_.layout.buckets()[placed.bucket].dtype != Dtype::kF32;
  });
}

void LocalSums::add(size_t unit, std::byte* gradients) {
  const std::span<const UnitBucket> buckets = ctx_.layout.units()[unit].trained();
  if (sums_[unit].bytes() == 0) {
    std::vector<Buffer> shapes;
    for (const UnitBucket& placed : buckets) {
      shapes.push_back({.count = ctx_.layout.buckets()[placed.bucket].count, .dtype = Dtype::kF32});
    }
    sums_[unit] = Arena(ctx_.transient.source(), shapes);
  }
  for (size_t i = 0; i < buckets.size(); ++i) {
    const Buffer fresh = ctx_.layout.buckets()[buckets[i].bucket].at(gradients + buckets[i].offset);
    ctx_.kernels().convert(fresh, sums_[unit][i], {.accumulate = is_started_[unit]},
                           ctx_.mesh.stream());
  }
  is_started_[unit] = true;
}

void LocalSums::add_to(Buffer whole, size_t unit, size_t bucket) const {
  if (!is_started_[unit]) return;
  ctx_.kernels().convert(sum_of(unit, bucket), whole, {.accumulate = true}, ctx_.mesh.stream());
}

Buffer LocalSums::sum_of(size_t unit, size_t bucket) const {
  const std::span<const UnitBucket> buckets = ctx_.layout.units()[unit].trained();
  return sums_[unit][std::ranges::find(buckets, bucket, &UnitBucket::bucket) - buckets.begin()];
}

size_t LocalSums::bytes() const {
  size_t total = 0;
  for (const Arena& arena : sums_) total += arena.bytes();
  return total;
}

}  // namespace shardwise
