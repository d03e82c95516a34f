#include "sharding/grads/buffers.hpp"

#include "core/timeouts.hpp"

namespace shardwise {

GradBuffers::GradBuffers(EngineContext& context, IdlePages& pages)
    : ctx_(context),
      pages_(pages),
      casts_(casts_gradients(ctx_.layout)),
      shared_(ctx_.device(), ctx_.transient.source_for_windows(ctx_.mesh.all()),
              shared_grad_pool(ctx_.config, ctx_.layout)),
      private_(ctx_.device(), ctx_.transient.source(), private_grad_pool(ctx_.config, ctx_.layout)),
      in_use_(ctx_.layout.units().size()) {
  const size_t narrow_count = largest_narrow_bucket(ctx_.layout);
  if (narrow_count > 0) ctx_.mesh.all().reserve_sources(narrow_count);
  if (ctx_.config.compress != Codec::kNone) {
    ctx_.mesh.all().reserve_addends(largest_trained_bucket(ctx_.layout));
  }
}

// With no slot to spare, each unit would wait for the reduction of the one before it.
void GradBuffers::make_room(size_t open_units) {
  if (!casts_) shared_.widen(open_units + 1);
}

std::byte* GradBuffers::open(size_t unit, Wait wait, Stream stream) {
  if (in_use_[unit] == nullptr) {
    Pool::Slot& slot = choose(unit, wait);
    (&slot == shared_.of(unit) ? shared_ : private_).memory_of(slot);
    in_use_[unit] = &slot;
  }
  in_use_[unit]->free->hold(stream);
  return in_use_[unit]->data;
}

// A bounded wait tries, in this order: the unit's shared slot or a private one that is free now,
// either of them after waiting, and new memory. A slot last used in an earlier pass counts as free,
// since every rank has queued that reduction.
Pool::Slot& GradBuffers::choose(size_t unit, Wait wait) {
  Pool::Slot* shared = casts_ ? nullptr : shared_.of(unit);
  if (wait == Wait::kOnStream) return shared != nullptr ? *shared : private_.take(unit);

  const auto free_within = [this](double seconds) {
    return [this, seconds](const Pool::Slot& slot) {
      if (slot.pass != pass_ || slot.free->wait(has_timed_out_ ? 0 : seconds)) return true;
      has_timed_out_ |= seconds > 0;
      return false;
    };
  };
  if (shared != nullptr && free_within(0)(*shared)) return *shared;
  if (private_.try_take(unit, free_within(0))) return *private_.of(unit);
  const double limit = std::min(timeouts::kGradBufferWait,
                                timeouts::kGradBufferWaitFraction * ctx_.mesh.all().timeout());
  if (shared != nullptr && free_within(limit)(*shared)) return *shared;
  return private_.take(unit, free_within(limit));
}

Buffer GradBuffers::scratch(size_t param) {
  if (scratch_.data() == nullptr) {
    size_t bytes = 1;
    for (size_t i = 0; i < ctx_.layout.param_count(); ++i) {
      const Param& each = ctx_.config.params[i];
      if (each.role != Role::kTrained) continue;
      bytes = std::max(bytes, each.count() * size_of(each.dtype()));
    }
    scratch_ = ctx_.transient.source()(bytes);
  }
  return {scratch_.data(), ctx_.layout.placement(param).count, ctx_.config.params[param].dtype()};
}

void GradBuffers::drain(size_t unit, const std::function<void(size_t, Buffer)>& reduce) {
  const Unit& shape = ctx_.layout.units()[unit];
  std::byte* slot = shared_.memory_of(shared_.take(unit));
  pages_.take({slot, shape.wire_bytes}, ctx_.mesh.stream());
  if (const Pool::Slot* waiting = private_.of(unit)) {
    for (const UnitBucket& placed : shape.trained()) {
      const Bucket& bucket = ctx_.layout.buckets()[placed.bucket];
      ctx_.kernels().convert(bucket.at(waiting->data + placed.offset),
                             bucket.on_wire(slot + placed.wire_offset), {}, ctx_.mesh.stream());
    }
    release(private_, unit, shape.gradient_bytes);
  }
  for (const UnitBucket& placed : shape.trained()) {
    reduce(placed.bucket, ctx_.layout.buckets()[placed.bucket].on_wire(slot + placed.wire_offset));
  }
  release(shared_, unit, shape.wire_bytes);
  in_use_[unit] = nullptr;
}

// The unit keeps its shared slot, since the other ranks cannot know of this.
void GradBuffers::discard(size_t unit) {
  if (in_use_[unit] == nullptr) return;
  in_use_[unit]->free->record(ctx_.mesh.stream());
  private_.give_back(unit);
  in_use_[unit] = nullptr;
}

void GradBuffers::end_pass() {
  has_timed_out_ = false;
  ++pass_;
}

void GradBuffers::free_private_slots() {
  if (casts_ || private_.bytes() == 0) return;
  ctx_.mesh.all().wait();
  private_.clear();
}

bool GradBuffers::is_borrowed(const Pool& pool) const {
  return ctx_.transient.has_allocator() &&
         (&pool == &private_ || ctx_.mesh.all().has_local_windows());
}

// A reduction ends only when the peers have read the slot.
void GradBuffers::give_back_pages() {
  const bool holds_gradients = std::ranges::count(in_use_, nullptr) < std::ssize(in_use_);
  if (holds_gradients || !pages_.are_wanted()) return;
  for (Pool* pool : {&shared_, &private_}) {
    if (is_borrowed(*pool)) continue;
    const bool is_shared = pool == &shared_ && ctx_.mesh.all().maps_peers();
    for (const Arena& arena : pool->allocations()) pages_.give_back(arena.all(), is_shared);
    pool->record_all(ctx_.mesh.stream());
  }
}

void GradBuffers::return_to_allocator() {
  for (Pool* pool : {&shared_, &private_}) {
    if (is_borrowed(*pool) && ctx_.config.lends_idle_memory()) pool->vacate();
  }
}

size_t GradBuffers::idle_bytes() const {
  size_t bytes = 0;
  for (const Pool* pool : {&shared_, &private_}) {
    const bool is_lent = is_borrowed(*pool) ? ctx_.config.lends_idle_memory() : pages_.is_on();
    if (is_lent) bytes += pool->bytes();
  }
  return bytes;
}

void GradBuffers::release(Pool& pool, size_t unit, size_t bytes) {
  ctx_.poison(pool.of(unit)->data, bytes, ctx_.mesh.stream());
  pool.of(unit)->free->record(ctx_.mesh.stream());
  pool.of(unit)->pass = pass_;
  pool.give_back(unit);
}

}  // namespace shardwise
