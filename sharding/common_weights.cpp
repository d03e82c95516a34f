#include "sharding/common_weights.hpp"

#include "core/host/pages.hpp"

namespace shardwise {
std::vector<bool> units_in_place(const Config& config, const Layout& layout) {
  std::vector<bool> in_place;
  std::vector<bool> is_placed(layout.buckets().size());
  for (const Unit& unit : layout.units()) {
    bool is_alone = true;
    for (const UnitBucket& placed : unit.buckets) {
      is_alone &= !is_placed[placed.bucket];
      is_placed[placed.bucket] = true;
    }
    in_place.push_back(is_alone && !config.poison && config.allocator == nullptr);
  }
  return in_place;
}

// Each unit starts on a page, so that a write to one makes no private copy of another.
CommonWeights::CommonWeights(const Config& config, const Layout& layout, reads::PeerMemory& peers)
    : wholes_(layout.buckets().size()), shards_(wholes_.size()), in_place_(layout.units().size()) {
  std::map<size_t, size_t> bucket_offsets;
  size_t bytes = 0;
  for (const Unit& unit : layout.units()) {
    bytes = round_up(bytes, page_bytes());
    for (const UnitBucket& placed : unit.buckets) {
      if (!bucket_offsets.try_emplace(placed.bucket, bytes).second) continue;
      bytes = plus(bytes, aligned_bytes(layout.buckets()[placed.bucket].at(nullptr)));
    }
  }

  Communicator& comm = peers.comm();
  memory_ = comm.allocate(divide_up(bytes, comm.size()));
  std::byte* start = comm.counterpart(memory_.data(), 0);
  for (const auto& [bucket, offset] : bucket_offsets) {
    wholes_[bucket] = layout.buckets()[bucket].at(start + offset);
    shards_[bucket] = part_of(wholes_[bucket], comm.rank(), comm.size());
    Owner own(shards_[bucket].data, [kept = memory_](void* /*data*/) {});
    peers.add_part(SharedMemory({std::move(own), shards_[bucket].bytes()}));
  }

  if (!PrivateView::is_free()) return;
  despite_errors([&] { view_.emplace(comm.map_privately(memory_.data())); });
  if (!view_) return;
  const std::vector<bool> is_in_place = units_in_place(config, layout);
  for (size_t index = 0; index < is_in_place.size(); ++index) {
    const Unit& unit = layout.units()[index];
    if (!is_in_place[index] || unit.buckets.empty()) continue;
    in_place_[index] = {view_->data() + bucket_offsets[unit.buckets[0].bucket], unit.bytes};
  }
}

}  // namespace shardwise
