#include "sharding/gatherer.hpp"

#include <utility>

namespace shardwise {

Gatherer::Gatherer(const Setting& setting, Weights& weights)
    : s_(setting),
      weights_(weights),
      rotating_(s_.device(), local(s_.device()), gather_pool(s_.config, s_.layout, true)),
      kept_(s_.device(), local(s_.device()), gather_pool(s_.config, s_.layout, false)),
      forecast_(s_.layout.units().size(), !s_.config.inference),
      units_(s_.config.keeps_weights() ? 0 : s_.layout.units().size()) {
  for (State& state : units_) state.whole = s_.device().make_event();
}

void Gatherer::acquire(size_t unit, Pass pass, void* into, Stream stream) {
  State& state = units_[unit];
  if (state.in_use) return state.whole->hold(stream);

  std::optional<size_t> next = s_.config.prefetch ? forecast_.after(unit, pass) : std::nullopt;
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
  forecast_.cut();
}

void Gatherer::gather(size_t unit, std::byte* into) {
  const Stream stream = s_.mesh.stream();
  const std::vector<Member>& members = s_.layout.units()[unit].members;
  size_t sent = 0;
  for (const Member& member : members) sent += sent_to_gather(s_.layout, member.bucket);
  s_.profiler.measure(Activity::kGather, unit, sent, stream, [&] {
    for (const Member& member : members) {
      weights_.gather(member.bucket, into + member.offset, cat("the gather of unit ", unit),
                      stream);
    }
  });
  units_[unit].whole->record(stream);
}

void Gatherer::gather_to_pool(size_t unit) {
  if (units_[unit].pooled != nullptr || s_.layout.units()[unit].members.empty()) return;
  units_[unit].pooled = pool_of(unit).take_in_rotation(unit, 0).data;
  gather(unit, units_[unit].pooled);
}

void Gatherer::drop_if_unwanted(size_t unit) {
  if (!units_[unit].in_use && expected_ != unit && s_.config.reshards[unit]) drop(unit);
}

void Gatherer::drop(size_t unit) {
  if (units_[unit].pooled == nullptr) return;
  s_.poison(std::exchange(units_[unit].pooled, nullptr), s_.layout.units()[unit].bytes);
  pool_of(unit).give_back(unit);
}

}  // namespace shardwise
