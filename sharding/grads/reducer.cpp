#include "sharding/grads/reducer.hpp"

#include <map>
#include <set>

namespace shardwise {

// From stage 2 on slots are reused, while the ranks may differ in the order of their gradients.
GradBuffers::Wait Reducer::slot_wait() {
  const bool may_deadlock = !ctx_.config.keeps_gradients() && interleaving_.check();
  return may_deadlock ? GradBuffers::Wait::kBounded : GradBuffers::Wait::kOnStream;
}

Reducer::Destination Reducer::destination(size_t param, Stream stream) {
  return destination_in(buffers_.open(ctx_.layout.placement(param).unit, slot_wait(), stream),
                        param, stream);
}

Reducer::Destination Reducer::destination_in(std::byte* unit, size_t param, Stream stream) {
  const Placement& place = ctx_.layout.placement(param);
  const Buffer buffer{unit + place.unit_offset, place.count, ctx_.config.params[param].dtype()};
  pages_.note_pass();
  pages_.take(buffer, stream);
  return {buffer, tracker_.note_gradient(param)};
}

// The copies wait in a batch, which is launched when a unit is complete, so that its buffer can be
// reduced and passed on before the next unit needs one.
void Reducer::add(std::span<const Gradient> gradients, bool discards, Stream stream,
                  const std::function<void()>& on_ready) {
  std::vector<Conversion> batch;
  std::set<size_t> targets;
  std::map<size_t, std::byte*> open_units;
  const auto launch = [&] {
    if (!batch.empty()) ctx_.kernels().convert_each(batch, stream);
    ctx_.mesh.wait_for_caller(stream);
    on_ready();
    batch.clear();
    targets.clear();
    open_units.clear();
  };
  for (const Gradient& gradient : gradients) {
    const Placement& place = ctx_.layout.placement(gradient.param);
    if (gradient.data != nullptr && !discards) {
      if (targets.contains(place.first_alias)) launch();  // Tied copies would race.
      targets.insert(place.first_alias);
      const auto [unit, is_new] = open_units.try_emplace(place.unit);
      if (is_new) unit->second = buffers_.open(place.unit, slot_wait(), stream);
      const Destination to = destination_in(unit->second, gradient.param, stream);
      batch.push_back({{gradient.data, place.count, gradient.dtype}, to.buffer, to.add});
    }
    if (gradient.is_ready) tracker_.note_ready(gradient.param);
    if (&gradient == &gradients.back() || tracker_.is_complete(place.unit)) launch();
    if (!sync_ && tracker_.is_complete(place.unit)) sum_locally(place.unit);
  }
}

void Reducer::close_unit(size_t unit) {
  tracker_.reopen(unit);
  if (!sync_) sum_locally(unit);
}

void Reducer::end_pass() {
  if (sync_) {
    shards_.end_pass();
  } else {
    for (size_t unit = 0; unit < ctx_.layout.units().size(); ++unit) sum_locally(unit);
  }
  tracker_.end_pass();
  buffers_.end_pass();
  interleaving_.end_pass();
  pages_.end_pass(idle_bytes());
  buffers_.give_back_pages();
}

void Reducer::lend_new_memory() {
  shards_.give_back_zeros();
  buffers_.give_back_pages();
  buffers_.return_to_allocator();
}

void Reducer::end_step() {
  for (size_t unit = 0; unit < ctx_.layout.units().size(); ++unit) {
    buffers_.discard(unit);
    local_sums_.forget(unit);
    tracker_.note_reduced(unit);
  }
  shards_.forget();
  tracker_.end_step();
}

// To free a GPU's memory is to wait for all of its work, which other collectives may be holding up.
void Reducer::trim() {
  if (slot_wait() == GradBuffers::Wait::kOnStream) buffers_.free_private_slots();
}

void Reducer::reduce(size_t unit, const char* noun) {
  const Stream stream = ctx_.mesh.stream();
  const std::string label = cat("the reduction of gradient ", noun, " ", unit);
  const size_t sent = ctx_.traffic().to_reduce(unit);
  ctx_.profiler.measure(Activity::kReduce, unit, sent, stream, [&] {
    buffers_.drain(unit, [&](size_t bucket, Buffer whole) {
      zero_absent(unit, bucket, whole);
      local_sums_.add_to(whole, unit, bucket);
      if (ctx_.config.compress != Codec::kNone) zero_padding(bucket, whole);
      shards_.add(bucket, whole, label);
    });
  });
  local_sums_.forget(unit);
  tracker_.note_reduced(unit);
}

void Reducer::sum_locally(size_t unit) {
  std::byte* gradients = buffers_.in_use(unit);
  if (gradients == nullptr || !local_sums_.is_needed(unit)) return;
  for (const UnitBucket& placed : ctx_.layout.units()[unit].trained()) {
    zero_absent(unit, placed.bucket,
                ctx_.layout.buckets()[placed.bucket].at(gradients + placed.offset));
  }
  local_sums_.add(unit, gradients);
  buffers_.discard(unit);
  tracker_.note_reduced(unit);
}

// Tied parameters have a buffer in each of their units.
std::vector<Buffer> Reducer::local_parts(size_t param) const {
  std::vector<Buffer> parts;
  for (size_t alias = 0; alias < ctx_.layout.param_count(); ++alias) {
    const Placement& place = ctx_.layout.placement(alias);
    if (ctx_.config.owner(alias) != ctx_.config.owner(param) || place.first_alias != alias)
      continue;
    if (tracker_.is_written(alias)) {
      parts.push_back({buffers_.in_use(place.unit) + place.unit_offset, place.count,
                       ctx_.config.params[alias].dtype()});
    }
    if (local_sums_.has(place.unit)) {
      parts.push_back(
          local_sums_.sum_of(place.unit, place.bucket).slice(place.offset, place.count));
    }
  }
  return parts;
}

void Reducer::drop(size_t param, Stream stream) {
  for (const Buffer& part : local_parts(param)) ctx_.device().zero(part.data, part.bytes(), stream);
  if (!shards_.has_begun()) tracker_.set_used(param, false);
}

void Reducer::set_used(const uint8_t* used) {
  tracker_.end_step();
  for (size_t param = 0; param < ctx_.layout.param_count(); ++param) {
    const bool is_trained = ctx_.config.params[param].role == Role::kTrained;
    if (used[param] != 0 && is_trained) tracker_.set_used(param, true);
  }
}

void Reducer::zero_absent(size_t unit, size_t bucket, Buffer whole) {
  for (const size_t param : ctx_.layout.units()[unit].params) {
    const Placement& place = ctx_.layout.placement(param);
    if (place.bucket != bucket || tracker_.is_written(param)) continue;
    const Buffer absent = whole.slice(place.offset, place.count);
    ctx_.device().zero(absent.data, absent.bytes(), ctx_.mesh.stream());
  }
}

// A slot still has other buckets' gradients there, which must not enter a block's scale.
void Reducer::zero_padding(size_t bucket, Buffer whole) {
  std::vector<Conversion> fills;
  for (const size_t param : ctx_.layout.buckets()[bucket].params) {
    const Placement& place = ctx_.layout.placement(param);
    const size_t used = place.offset + place.count;
    const Buffer rest = whole.slice(used, round_up(used, kBlockSize) - used);
    if (rest.count > 0) fills.push_back({{zeros_.data(), rest.count, rest.dtype}, rest});
  }
  if (!fills.empty()) ctx_.kernels().convert_each(fills, ctx_.mesh.stream());
}

}  // namespace shardwise
