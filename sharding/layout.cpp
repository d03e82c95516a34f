#include "sharding/layout.hpp"

#include <algorithm>

#include "kernels/buckets.hpp"

namespace shardwise {

Layout::Layout(const Config& config, int ranks) : placements_(config.params.size()) {
  // Gradients are expected from the last parameter to the first.
  std::vector<Buffer> backward;
  for (auto param = config.params.rbegin(); param != config.params.rend(); ++param) {
    backward.push_back({nullptr, param->count(), param->dtype});
  }
  const std::vector<size_t> assigned = assign_buckets(backward, config.bucket_bytes);
  buckets_.resize(*std::max_element(assigned.begin(), assigned.end()) + 1);
  for (size_t i = 0; i < assigned.size(); ++i) {
    buckets_[assigned[i]].dtype = backward[i].dtype;
    buckets_[assigned[i]].params.push_back(assigned.size() - 1 - i);
  }
  std::sort(buckets_.begin(), buckets_.end(),
            [](const Bucket& a, const Bucket& b) { return a.params.back() > b.params.back(); });

  for (size_t index = 0; index < buckets_.size(); ++index) {
    Bucket& bucket = buckets_[index];
    for (const size_t param : bucket.params) {
      const size_t count = config.params[param].count();
      placements_[param] = {index, bucket.count, count};
      bucket.count = plus(bucket.count, round_up(count, kAlignment));
    }
    bucket.count = round_up(bucket.count, kAlignment * ranks);
  }
}

std::vector<Fragment> Layout::fragments(size_t bucket, int part, int parts) const {
  const size_t length = buckets_[bucket].count / parts;
  const size_t begin = part * length;
  std::vector<Fragment> found;
  for (const size_t param : buckets_[bucket].params) {
    const Placement& place = placements_[param];
    const size_t first = std::max(place.offset, begin);
    const size_t end = std::min(place.offset + place.count, begin + length);
    if (first < end) found.push_back({param, first - begin, end - first});
  }
  return found;
}

}  // namespace shardwise
