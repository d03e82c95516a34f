#include "sharding/engine/unit_reductions.hpp"

namespace shardwise {
namespace {

constexpr const char* kEndOfPass = "sw_engine_backward_end";

// The units' numbers are in the order of the forward pass.
std::vector<Turn> expected_turns(const Config& config, const Layout& layout) {
  std::vector<Turn> turns;
  for (size_t unit = layout.units().size(); unit-- > 0;) {
    if (!layout.units()[unit].trained().empty()) turns.push_back({unit});
  }
  if (has_enclosing_unit(config) && turns.size() > 1 && turns.back().unit == 0) {
    turns.back().lead = Turn::kFromStart;
  }
  return turns;
}

}  // namespace

UnitReductions::UnitReductions(EngineContext& context, Reducer& reducer)
    : ctx_(context),
      reducer_(reducer),
      order_(expected_turns(ctx_.config, ctx_.layout)),
      queue_(reducer, ctx_.layout.units().size(), "unit"),
      units_(ctx_.layout.units().size()),
      needed_(units_.size()) {
  queue_.start(order_.turns());
}

void UnitReductions::note_forward(size_t unit) {
  units_[unit].calls_to_come = std::min(units_[unit].calls_to_come, INT32_MAX - 1) + 1;
  has_seen_forward_ = true;
}

// Two contributions may be added in 16 bits, as PyTorch would, but a long sum would stall.
void UnitReductions::open(size_t unit) {
  if (units_[unit].closings >= 2) reducer_.sum_locally(unit);
  units_[unit].is_open = true;
  units_[unit].opened_at = trace_.size();
  advance();
}

// Where gathers share the stream with the reductions, the turns must follow from the acquires
// alone.
void UnitReductions::close(size_t unit, bool discards) {
  UnitPass& state = units_[unit];
  state.is_open = false;
  --state.calls_to_come;
  reducer_.close_unit(unit);
  const bool counts = reducer_.has_gradients(unit) || ctx_.gathers_need_agreement;
  if (!ctx_.layout.units()[unit].trained().empty() && (counts || discards)) {
    ++state.closings;
    const bool is_from_start = state.opened_at == 0 && !trace_.empty();
    const size_t lead = is_from_start ? Turn::kFromStart : trace_.size() - state.opened_at;
    if (counts) trace_.push_back({unit, lead});
  }
  advance();
}

void UnitReductions::advance() {
  while (!queue_.remaining().empty()) {
    const size_t unit = queue_.remaining().front().unit;
    if (units_[unit].is_open || (units_[unit].closings == 0 && !has_gone_past_next_turn())) return;
    units_[unit].closings = 0;
    needed_[unit] |= reducer_.has_gradients(unit) ? 1 : 0;
    queue_.take_turn();
  }
}

// Either choice can cost private memory: to wait, for the later units that are closed already, and
// to pass up, for the earlier ones that may yet come. So the rank passes up as soon as that is the
// smaller. A unit that had no forward call will not come, and is passed up when a later one opens.
bool UnitReductions::has_gone_past_next_turn() const {
  size_t waiting = 0;
  size_t to_come = 0;
  size_t index = queue_.taken();
  for (const Turn& turn : queue_.remaining()) {
    const UnitPass& state = units_[turn.unit];
    const size_t bytes = ctx_.layout.units()[turn.unit].gradient_bytes;
    const bool is_early = turn.opens_at(index++) > queue_.taken();
    if (state.is_open) {
      if (is_early && has_seen_forward_ && to_come == 0) return true;
    } else if (state.closings > 0) {
      waiting += bytes;
      if (waiting >= to_come) return true;
    } else if (state.calls_to_come > 0 || !has_seen_forward_) {
      to_come += bytes;
    }
  }
  return false;
}

void UnitReductions::end_pass() {
  if (reducer_.syncs()) {
    for (const Turn& turn : queue_.remaining()) {
      needed_[turn.unit] |= reducer_.has_gradients(turn.unit) ? 1 : 0;
    }
    queue_.take_remaining();
    agree_on_rest();
    queue_.start(order_.turns());
  }
  units_.assign(units_.size(), {});
  needed_.assign(needed_.size(), 0);
  trace_.clear();
  has_seen_forward_ = false;
}

std::vector<uint32_t> UnitReductions::most_of(std::vector<uint32_t> values) const {
  if (ctx_.layout.ranks() == 1) return values;
  ctx_.mesh.all().run_on_host({{Kind::kAllReduce, Dtype::kU32, Op::kMax, 0, values.size()},
                               values.data(),
                               values.data(),
                               kEndOfPass});
  return values;
}

// The ranks exchange, for each unit, whether it is left over and how many turns it has needed. The
// last value is the length of the longest trace that the order does not cover.
void UnitReductions::agree_on_rest() {
  const size_t count = units_.size();
  std::vector<uint32_t> own(2 * count + 1);
  for (const Turn& turn : trace_) ++own[count + turn.unit];
  for (size_t unit = 0; unit < count; ++unit) {
    own[unit] = reducer_.has_gradients(unit) ? 1 : 0;
    own[count + unit] = std::max(own[count + unit], needed_[unit]);
  }
  own.back() = order_.covers(trace_) ? 0 : trace_.size();
  const std::vector<uint32_t> most = most_of(own);

  for (size_t unit = count; unit-- > 0;) {
    if (most[unit] != 0) queue_.reduce_extra(unit);
  }
  const bool is_covered = most.back() == 0;
  if (!is_covered) {
    const uint32_t candidate = own.back() == most.back() ? ctx_.mesh.all().rank() : 0;
    adopt_trace_of(static_cast<int>(most_of({candidate})[0]), most.back());
    // What was early or left over need not be so again, unless the passes keep changing.
    if (was_covered_ && may_trim_) reducer_.trim();
  }
  was_covered_ = is_covered;
  order_.drop_idle(std::span(most).subspan(count, count));
}

void UnitReductions::adopt_trace_of(int root, size_t length) {
  trace_.resize(length);
  const Buffer bytes{trace_.data(), length * sizeof(Turn)};
  ctx_.mesh.all().run_on_host(broadcast_in_place(bytes, root, kEndOfPass));
  order_.adopt(trace_);
}

}  // namespace shardwise
