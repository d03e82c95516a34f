#include "sharding/grads/local_sums.hpp"

namespace shardwise {

bool LocalSums::is_needed(size_t unit) const {
  return std::ranges::any_of(s_.layout.units()[unit].trained(), [&](const Member& member) {
    return s_.layout.buckets()[member.bucket].dtype != Dtype::kF32;
  });
}

void LocalSums::add(size_t unit, std::byte* gradients) {
  const std::span<const Member> members = s_.layout.units()[unit].trained();
  const auto bucket = [&](size_t i) -> const Bucket& {
    return s_.layout.buckets()[members[i].bucket];
  };
  if (sums_[unit].size() == 0) {
    sums_[unit] = Arena(s_.passing.source(), members.size(), [&](size_t i) {
      return Buffer{nullptr, bucket(i).count, Dtype::kF32};
    });
  }
  for (size_t i = 0; i < members.size(); ++i) {
    s_.kernels().convert(bucket(i).at(gradients + members[i].offset), sums_[unit][i],
                         {.accumulate = is_started_[unit]}, s_.mesh.stream());
  }
  is_started_[unit] = true;
}

void LocalSums::add_to(Buffer whole, size_t unit, size_t bucket) const {
  if (!is_started_[unit]) return;
  const std::span<const Member> members = s_.layout.units()[unit].trained();
  const auto member = std::ranges::find(members, bucket, &Member::bucket);
  s_.kernels().convert(sums_[unit][member - members.begin()], whole, {.accumulate = true},
                       s_.mesh.stream());
}

size_t LocalSums::bytes() const {
  size_t total = 0;
  for (const Arena& arena : sums_) total += arena.bytes();
  return total;
}

}  // namespace shardwise
