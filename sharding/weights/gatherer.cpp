#include "sharding/weights/gatherer.hpp"

#include <utility>

namespace shardwise {
namespace {

PoolShape own_pool(const EngineContext& context, bool resharded) {
  if (context.passing.has_allocator()) return {};
  return gather_pool(context.config, context.layout, resharded);
}

}  // namespace

Gatherer::Gatherer(const EngineContext& context, Weights& weights)
    : s_(context),
      weights_(weights),
      rotating_(s_.device(), local(s_.device()), own_pool(s_, true)),
      kept_(s_.device(), local(s_.device()), own_pool(s_, false)),
      predictor_(s_.layout.units().size(), !s_.config.inference),
      units_(s_.config.keeps_weights() ? 0 : s_.layout.units().size()) {
  for (State& state : units_) state.whole = s_.device().make_event();
}

void Gatherer::acquire(size_t unit, Pass pass, void* into, Stream stream) {
  State& state = units_[unit];
  if (state.in_use) return state.whole->hold(stream);

  std::optional<size_t> next = s_.config.prefetch ? predictor_.after(unit, pass) : std::nullopt;
  if (next && units_[*next].in_use) next.reset();
  state.in_use = true;
  if (const auto wrong = std::exchange(expected_, next)) drop_if_unwanted(*wrong);

  const bool is_wanted_later = next == unit || !s_.config.reshards[unit];
  if (into != nullptr && state.pooled == nullptr && !is_wanted_later) {
    s_.mesh.follow(stream);
    gather(unit, static_cast<std::byte*>(into));
  } else {
    gather_to_pool(unit);
  }
  if (next) gather_to_pool(*next);

  state.address = into != nullptr ? static_cast<std::byte*>(into) : state.pooled;
  state.whole->hold(stream);
  if (into != nullptr && state.pooled != nullptr) {
    s_.device().copy(into, state.pooled, s_.layout.units()[unit].bytes, stream);
    state.whole->record(stream);
    s_.mesh.follow(stream);
  }
}

void Gatherer::note_use(size_t unit, Stream stream) {
  const State& state = units_[unit];
  if (state.borrowed.data() == nullptr) return;
  state.whole->hold(stream);
  state.whole->record(stream);
}

void Gatherer::retire(size_t unit) {
  units_[unit].in_use = false;
  units_[unit].address = nullptr;
  drop_if_unwanted(unit);
}

void Gatherer::drop_all() {
  for (size_t unit = 0; unit < units_.size(); ++unit) drop(unit);
  expected_.reset();
}

void Gatherer::invalidate() {
  drop_all();
  predictor_.cut();
}

void Gatherer::gather(size_t unit, std::byte* into) {
  const Stream stream = s_.mesh.stream();
  const std::vector<Member>& members = s_.layout.units()[unit].members;
  size_t sent = 0;
  for (const Member& member : members) sent += sent_to_gather(s_.layout, member.bucket);
  s_.profiler.measure(Activity::kGather, unit, sent, stream, [&] {
    weights_.gather(members, into, cat("the gather of unit ", unit), stream);
  });
  units_[unit].whole->record(stream);
}

void Gatherer::gather_to_pool(size_t unit) {
  State& state = units_[unit];
  const Unit& shape = s_.layout.units()[unit];
  if (state.pooled != nullptr || shape.bytes == 0) return;
  if (s_.passing.has_allocator()) {
    state.borrowed = s_.passing.for_unit(unit, shape.bytes);
    state.pooled = state.borrowed.data();
  } else {
    state.pooled = pool_of(unit).take_in_rotation(unit, 0).data;
  }
  gather(unit, state.pooled);
}

void Gatherer::drop_if_unwanted(size_t unit) {
  if (!units_[unit].in_use && expected_ != unit && s_.config.reshards[unit]) drop(unit);
}

void Gatherer::drop(size_t unit) {
  State& state = units_[unit];
  if (state.pooled == nullptr) return;
  std::byte* data = std::exchange(state.pooled, nullptr);
  const size_t bytes = s_.layout.units()[unit].bytes;
  if (!s_.passing.has_allocator()) {
    s_.poison(data, bytes, s_.mesh.stream());
    return pool_of(unit).give_back(unit);
  }
  const Stream stream = s_.passing.callers_stream();
  state.whole->hold(stream);  // A gather that was a wrong guess may still be running.
  s_.poison(data, bytes, stream);
  state.borrowed = {};
}

void Gatherer::count_memory(MemoryUse& use) const {
  use.buffers += rotating_.bytes() + kept_.bytes();
  for (const State& state : units_) use.buffers += state.borrowed.bytes();
}

}  // namespace shardwise
