#include "sharding/engine/reduction_order.hpp"

#include <algorithm>
#include <map>
#include <numeric>

namespace shardwise {
namespace {

// An idle turn costs a reduction of zeros, and a missing one costs its unit's gradients in memory.
constexpr int kMostIdlePasses = 4;

// Names each turn by its unit and by how many turns of that unit come before it.
std::vector<std::pair<size_t, size_t>> names_of(std::span<const Turn> turns) {
  std::map<size_t, size_t> earlier;
  std::vector<std::pair<size_t, size_t>> names;
  for (const Turn& turn : turns) names.emplace_back(turn.unit, earlier[turn.unit]++);
  return names;
}

}  // namespace

// Of units that open together, the one that stays open longest comes first.
std::vector<size_t> opening_order(std::span<const Turn> turns) {
  std::vector<size_t> order(turns.size());
  std::iota(order.rbegin(), order.rend(), 0);
  std::ranges::stable_sort(order, {}, [&](size_t index) { return turns[index].opens_at(index); });
  return order;
}

size_t most_open_units(std::span<const Turn> turns) {
  std::vector<size_t> opening(turns.size());
  for (size_t index = 0; index < turns.size(); ++index) ++opening[turns[index].opens_at(index)];
  size_t opened = 0;
  size_t most = 0;
  for (size_t closed = 0; closed < turns.size(); ++closed) {
    opened += opening[closed];
    most = std::max(most, opened - closed);
  }
  return most;
}

bool ReductionOrder::covers(std::span<const Turn> trace) const {
  size_t matched = 0;
  for (const Turn& turn : turns_) {
    if (matched == trace.size()) break;
    if (turn.unit == trace[matched].unit && turn.lead >= trace[matched].lead) ++matched;
  }
  return matched == trace.size();
}

void ReductionOrder::adopt(std::span<const Turn> trace) {
  // The place in the new order: that of a turn of the trace, and how far behind it.
  using Place = std::pair<size_t, size_t>;
  std::map<Place, std::pair<Turn, int>> merged;
  std::map<std::pair<size_t, size_t>, size_t> in_trace;
  for (const auto& name : names_of(trace)) {
    const size_t index = in_trace.size();
    in_trace[name] = index + 1;
    merged[{index + 1, 0}] = {trace[index], 0};
  }
  const auto names = names_of(turns_);
  size_t followed = 0;
  for (size_t index = 0; index < turns_.size(); ++index) {
    if (const auto found = in_trace.find(names[index]); found != in_trace.end()) {
      followed = found->second;
    } else {
      merged[{followed, index + 1}] = {turns_[index], idle_passes_[index]};
    }
  }
  turns_.clear();
  idle_passes_.clear();
  for (const auto& [place, entry] : merged) {
    turns_.push_back(entry.first);
    idle_passes_.push_back(entry.second);
  }
}

void ReductionOrder::drop_idle(std::span<const uint32_t> needed) {
  if (std::ranges::count(needed, 0U) == std::ssize(needed)) return;  // An empty pass says nothing.
  std::vector<uint32_t> left(needed.begin(), needed.end());
  size_t kept = 0;
  for (size_t index = 0; index < turns_.size(); ++index) {
    const bool is_needed = left[turns_[index].unit] > 0;
    if (is_needed) --left[turns_[index].unit];
    const int idle = is_needed ? 0 : idle_passes_[index] + 1;
    if (idle == kMostIdlePasses) continue;
    turns_[kept] = turns_[index];
    idle_passes_[kept++] = idle;
  }
  turns_.resize(kept);
  idle_passes_.resize(kept);
}

}  // namespace shardwise
