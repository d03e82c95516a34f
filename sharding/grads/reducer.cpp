#include "sharding/grads/reducer.hpp"

#include <map>
#include <set>

namespace shardwise {

Reducer::Reducer(const EngineContext& context, GradShards& sums)
    : s_(context),
      sums_(sums),
      buffers_(context),
      local_sums_(context),
      tracker_(s_.config, s_.layout),
      owed_(s_.layout.units().size()) {
  if (!s_.config.keeps_weights()) return;
  follow_order(s_.config.arrivals());
  reserve_ahead();
}

Reducer::Destination Reducer::destination(size_t param, Stream stream) {
  return destination_in(buffers_.open(s_.layout.placement(param).unit, stream), param);
}

Reducer::Destination Reducer::destination_in(std::byte* unit, size_t param) {
  const Placement& place = s_.layout.placement(param);
  const Buffer buffer{unit + place.unit_offset, place.count, s_.config.params[param].dtype()};
  return {buffer, tracker_.note_gradient(param)};
}

// The copies wait in a batch, which is launched when a unit is complete, so that its buffer can be
// reduced and passed on before the next unit needs one.
void Reducer::add(std::span<const Gradient> gradients, bool discards, Stream stream) {
  std::vector<Conversion> batch;
  std::set<size_t> sites_in_batch;
  std::map<size_t, std::byte*> open_units;
  const auto launch = [&] {
    s_.kernels().convert_each(batch, stream);
    s_.mesh.follow(stream);
    reduce_complete_units();
    batch.clear();
    sites_in_batch.clear();
    open_units.clear();
  };
  for (const Gradient& gradient : gradients) {
    const Placement& place = s_.layout.placement(gradient.param);
    if (gradient.data != nullptr && !discards) {
      if (sites_in_batch.contains(place.site)) launch();  // The two copies would race.
      sites_in_batch.insert(place.site);
      const auto [unit, is_new] = open_units.try_emplace(place.unit);
      if (is_new) unit->second = buffers_.open(place.unit, stream);
      const Destination to = destination_in(unit->second, gradient.param);
      batch.push_back({{gradient.data, place.count, gradient.dtype}, to.buffer, to.add});
    }
    if (gradient.is_ready) tracker_.note_ready(gradient.param);
    if (&gradient == &gradients.back() || tracker_.is_complete(place.unit)) launch();
    if (!sync_ && tracker_.is_complete(place.unit)) sum_locally(place.unit);
  }
}

void Reducer::mark_ready(size_t param) {
  tracker_.note_ready(param);
  reduce_complete_units();
  const size_t unit = s_.layout.placement(param).unit;
  if (!sync_ && tracker_.is_complete(unit)) sum_locally(unit);
}

void Reducer::reduce_complete_units() {
  while (sync_ && reduced_ < order_.size() && tracker_.is_complete(order_[reduced_])) reduce_next();
}

void Reducer::open_unit(size_t unit) {
  if (s_.layout.units()[unit].trained().empty()) return;
  owed_[unit] = true;
  if (sync_) buffers_.reserve(unit);
}

void Reducer::close_unit(size_t unit) {
  tracker_.reopen(unit);
  if (sync_ && owed_[unit]) reduce(unit);
  if (!sync_) sum_locally(unit);
}

void Reducer::end_pass() {
  if (sync_) {
    for (size_t unit = 0; unit < owed_.size(); ++unit) {
      if (owed_[unit]) reduce(unit);
    }
    while (reduced_ < order_.size()) reduce_next();
    if (s_.config.keeps_weights() && learned_.empty()) learn_order();
    reduced_ = reserved_ = 0;
    reserve_ahead();
  } else {
    for (size_t unit = 0; unit < owed_.size(); ++unit) sum_locally(unit);
  }
  tracker_.end_pass();
  buffers_.end_pass();
}

void Reducer::forget() {
  for (size_t unit = 0; unit < owed_.size(); ++unit) {
    buffers_.discard(unit);
    local_sums_.forget(unit);
    tracker_.note_reduced(unit);
    owed_[unit] = false;
  }
  sums_.forget();
  tracker_.end_step();
}

void Reducer::follow_order(const std::vector<size_t>& params) {
  std::vector<size_t> arrived(s_.layout.units().size());
  order_.clear();
  for (const size_t param : params) {
    if (s_.config.params[param].role != Role::kTrained) continue;
    const size_t unit = s_.layout.placement(param).unit;
    if (++arrived[unit] == s_.layout.units()[unit].params.size()) order_.push_back(unit);
  }
}

// From the rank that saw the most, since another may have had no batch.
void Reducer::learn_order() {
  const std::string label = "the end of the first backward pass";
  const std::vector<size_t> counts = s_.mesh.all().share(tracker_.ready_count(), label);
  const auto root =
      static_cast<int>(std::max_element(counts.begin(), counts.end()) - counts.begin());
  std::vector<size_t> order = tracker_.order();
  s_.mesh.all().run_on_host(
      broadcast_in_place({order.data(), order.size() * sizeof(size_t)}, root, label));
  learned_ = std::move(order);
  const std::vector<size_t> guessed = order_;
  follow_order(learned_);
  // Gradients that were early for the guess need not be so again.
  if (order_ != guessed) buffers_.shed_landings();
}

void Reducer::reserve_ahead() {
  while (reserved_ < order_.size() && buffers_.try_reserve(order_[reserved_])) ++reserved_;
}

void Reducer::reduce_next() {
  reduce(order_[reduced_++]);
  reserve_ahead();
}

void Reducer::reduce(size_t unit) {
  const Stream stream = s_.mesh.stream();
  const std::string label =
      cat("the reduction of gradient ", s_.config.keeps_weights() ? "bucket " : "unit ", unit);
  const Communicator& all = s_.mesh.all();
  const size_t sent = sent_to_reduce(s_.layout, unit, all.device().kind(), all.is_p2p());
  s_.profiler.measure(Activity::kReduce, unit, sent, stream, [&] {
    buffers_.drain(unit, [&](size_t bucket, Buffer whole) {
      zero_absent(unit, bucket, whole);
      local_sums_.add_to(whole, unit, bucket);
      sums_.add(bucket, whole, label);
    });
  });
  local_sums_.forget(unit);
  tracker_.note_reduced(unit);
  owed_[unit] = false;
}

void Reducer::sum_locally(size_t unit) {
  std::byte* gradients = buffers_.in_use(unit);
  if (gradients == nullptr || !local_sums_.is_needed(unit)) return;
  for (const Member& member : s_.layout.units()[unit].trained()) {
    zero_absent(unit, member.bucket,
                s_.layout.buckets()[member.bucket].at(gradients + member.offset));
  }
  local_sums_.add(unit, gradients);
  buffers_.discard(unit);
  tracker_.note_reduced(unit);
}

void Reducer::zero_absent(size_t unit, size_t bucket, Buffer whole) {
  for (const size_t param : s_.layout.units()[unit].params) {
    const Placement& place = s_.layout.placement(param);
    if (place.bucket != bucket || tracker_.is_written(param)) continue;
    const Buffer absent = whole.slice(place.offset, place.count);
    s_.device().zero(absent.data, absent.bytes(), s_.mesh.stream());
  }
}

void Reducer::count_memory(MemoryUse& use) const {
  (s_.config.keeps_gradients() ? use.gradients : use.buffers) +=
      buffers_.bytes() + local_sums_.bytes();
}

}  // namespace shardwise
