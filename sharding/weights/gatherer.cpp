#include "sharding/weights/gatherer.hpp"

#include <utility>

#include "core/host/host_stream.hpp"

namespace shardwise {
namespace {

PoolShape own_pool(EngineContext& context, bool resharded) {
  if (context.transient.has_allocator()) return {};
  const CommonWeights* common = context.state.common_weights();
  return gather_pool(context.config, context.layout, resharded,
                     common != nullptr && common->view() != nullptr);
}

}  // namespace

Gatherer::Gatherer(EngineContext& context, Weights& weights)
    : ctx_(context),
      weights_(weights),
      rotating_(ctx_.device(), local(ctx_.device()), own_pool(ctx_, true)),
      kept_(ctx_.device(), local(ctx_.device()), own_pool(ctx_, false)),
      predictor_(ctx_.layout.units().size(), !ctx_.config.inference),
      units_(ctx_.layout.units().size()) {
  const CommonWeights* common = ctx_.state.common_weights();
  for (size_t unit = 0; unit < units_.size(); ++unit) {
    units_[unit].whole = ctx_.device().make_event();
    if (common != nullptr) units_[unit].in_place = common->in_place(unit);
  }
}

// A unit that was prefetched, or that is wanted again later, is in the engine's memory, and is
// copied to `into` if the caller gave that. Any other is gathered straight into it. The gather of
// the predicted unit is queued behind this one's, and so runs while the caller computes with this
// one.
void Gatherer::acquire(size_t unit, Pass pass, void* into, Stream stream) {
  UnitState& state = units_[unit];
  if (state.in_use) {
    state.whole->hold(stream);
    return;
  }

  std::optional<size_t> next = ctx_.config.prefetch ? predictor_.after(unit, pass) : std::nullopt;
  if (next && units_[*next].in_use) next.reset();
  state.in_use = true;
  if (const auto wrong = std::exchange(predicted_, next)) free_if_unwanted(*wrong);

  const bool is_wanted_later = next == unit || !ctx_.config.reshards[unit];
  if (into != nullptr && state.pooled == nullptr && !is_wanted_later) {
    ctx_.gather_after(stream);
    gather(unit, static_cast<std::byte*>(into));
  } else {
    gather_to_pool(unit);
  }
  if (next) gather_to_pool(*next);

  state.address = into != nullptr ? static_cast<std::byte*>(into) : state.pooled;
  state.whole->hold(stream);
  if (into != nullptr && state.pooled != nullptr) {
    ctx_.device().copy(into, state.pooled, ctx_.layout.units()[unit].bytes, stream);
    state.whole->record(stream);
    ctx_.gather_after(stream);
  }
}

void Gatherer::note_use(size_t unit, Stream stream) {
  const UnitState& state = units_[unit];
  if (state.borrowed.data() == nullptr) return;
  state.whole->hold(stream);
  state.whole->record(stream);
}

void Gatherer::release(size_t unit) {
  units_[unit].in_use = false;
  units_[unit].address = nullptr;
  free_if_unwanted(unit);
}

void Gatherer::free_gathered_units() {
  for (size_t unit = 0; unit < units_.size(); ++unit) free_unit(unit);
  predicted_.reset();
}

// Only fp32 weights are their own masters, which the caller steps. A framework that is trusted with
// those writes also looks after the units that it does not hold.
void Gatherer::keep_gathered_values(Stream stream) {
  const auto is_own_master = [&](const UnitBucket& placed) {
    return ctx_.layout.buckets()[placed.bucket].dtype == Dtype::kF32;
  };
  for (size_t unit = 0; unit < units_.size(); ++unit) {
    const UnitState& state = units_[unit];
    if (state.in_place.count == 0 || state.pooled == nullptr) continue;
    if (ctx_.config.trusts_writes && !state.in_use) continue;
    if (std::ranges::none_of(ctx_.layout.units()[unit].trained(), is_own_master)) continue;
    submit(stream, [view = ctx_.state.common_weights()->view(), range = state.in_place] {
      view->detach(range);
    });
  }
}

// A unit that is read in place only loses what the caller has written to it.
void Gatherer::gather(size_t unit, std::byte* into) {
  const Stream stream = ctx_.gather_stream();
  const std::vector<UnitBucket>& buckets = ctx_.layout.units()[unit].buckets;
  size_t sent = 0;
  for (const UnitBucket& placed : buckets) sent += ctx_.traffic().to_gather(placed.bucket);
  const Buffer in_place = units_[unit].in_place;
  ctx_.profiler.measure(Activity::kGather, unit, sent, stream, [&] {
    if (in_place.count == 0 || into != in_place.data) return weights_.gather_unit(unit, into);
    submit(stream,
           [view = ctx_.state.common_weights()->view(), in_place] { view->reset(in_place); });
  });
  units_[unit].whole->record(stream);
}

void Gatherer::gather_to_pool(size_t unit) {
  UnitState& state = units_[unit];
  const Unit& shape = ctx_.layout.units()[unit];
  if (state.pooled != nullptr || shape.bytes == 0) return;
  if (state.in_place.count > 0) {
    state.pooled = static_cast<std::byte*>(state.in_place.data);
  } else if (ctx_.transient.has_allocator()) {
    state.borrowed = ctx_.transient.borrow(unit, shape.bytes);
    ctx_.gather_after(ctx_.transient.callers_stream());  // Its earlier work may still use that.
    state.pooled = state.borrowed.data();
  } else {
    state.pooled = pool_of(unit).take_in_rotation(unit).data;
  }
  gather(unit, state.pooled);
}

void Gatherer::free_if_unwanted(size_t unit) {
  if (!units_[unit].in_use && predicted_ != unit && ctx_.config.reshards[unit]) free_unit(unit);
}

void Gatherer::free_unit(size_t unit) {
  UnitState& state = units_[unit];
  if (state.pooled == nullptr) return;
  std::byte* data = std::exchange(state.pooled, nullptr);
  if (state.in_place.count > 0) return;
  const size_t bytes = ctx_.layout.units()[unit].bytes;
  if (!ctx_.transient.has_allocator()) {
    ctx_.poison(data, bytes, ctx_.gather_stream());
    pool_of(unit).give_back(unit);
    return;
  }
  const Stream stream = ctx_.transient.callers_stream();
  state.whole->hold(stream);  // A gather that was a wrong guess may still be running.
  ctx_.poison(data, bytes, stream);
  state.borrowed = {};
}

size_t Gatherer::bytes() const {
  size_t total = rotating_.bytes() + kept_.bytes();
  for (const UnitState& state : units_) total += state.borrowed.bytes();
  return total;
}

}  // namespace shardwise
