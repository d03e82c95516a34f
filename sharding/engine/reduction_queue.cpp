#include "sharding/engine/reduction_queue.hpp"

namespace shardwise {

void ReductionQueue::start(const std::vector<Turn>& turns) {
  if (turns != turns_) {
    turns_ = turns;
    openings_ = opening_order(turns_);
    reducer_.buffers().make_room(most_open_units(turns_));
  }
  taken_ = 0;
  reserved_ = 0;
  reserve_ahead();
}

void ReductionQueue::take_turn() {
  const size_t unit = turns_[taken_].unit;
  ++taken_;
  reducer_.reduce(unit, noun_);
  has_slot_[unit] = false;
  reserve_ahead();
}

void ReductionQueue::reserve_ahead() {
  for (; reserved_ < openings_.size(); ++reserved_) {
    if (openings_[reserved_] < taken_) continue;
    const size_t unit = turns_[openings_[reserved_]].unit;
    if (has_slot_[unit] || !reducer_.buffers().try_reserve(unit)) return;
    has_slot_[unit] = true;
  }
}

}  // namespace shardwise
