#include "sharding/grads/buffers.hpp"

namespace shardwise {
namespace {

// Longer than one rank usually lags behind another.
constexpr double kPatienceSeconds = 5;

std::shared_ptr<void> engine_token() {
  static const auto token = std::make_shared<char>();
  return token;
}

}  // namespace

GradBuffers::GradBuffers(const EngineContext& context)
    : s_(context),
      casts_(casts_gradients(s_.layout)),
      slots_(s_.device(), s_.passing.source_for_windows(s_.mesh.all()),
             slot_pool(s_.config, s_.layout)),
      landings_(s_.device(), s_.passing.source(), landing_pool(s_.config, s_.layout)),
      in_use_(s_.layout.units().size()),
      engines_(engine_token()) {
  if (const size_t count = largest_narrow_bucket(s_.layout)) s_.mesh.all().reserve_sources(count);
}

// With no slot to spare, each unit would wait for the reduction of the one before it.
void GradBuffers::reserve(size_t unit) {
  if (!casts_) slots_.take_in_rotation(unit, 1);
}

std::byte* GradBuffers::open(size_t unit, Stream stream) {
  const Pool::Space*& space = in_use_[unit];
  if (space == nullptr) space = &choose(unit);
  space->free->hold(stream);
  return space->data;
}

// At stage 2 a space may be waiting for a reduction that a peer, whose gradients came in another
// order, has not started. If that peer first needs us in some other collective, waiting for the
// space would never end. So then the wait is bounded, and more memory is the way out.
const Pool::Space& GradBuffers::choose(size_t unit) {
  const Pool::Space* slot = casts_ ? nullptr : slots_.of(unit);
  if (!may_deadlock()) return slot != nullptr ? *slot : landings_.take(unit);

  const auto free_within = [this](double seconds) {
    return [this, seconds](const Pool::Space& space) {
      if (space.pass != pass_ || space.free->wait(has_lost_patience_ ? 0 : seconds)) return true;
      has_lost_patience_ |= seconds > 0;
      return false;
    };
  };
  if (slot != nullptr && free_within(0)(*slot)) return *slot;
  if (landings_.try_take(unit, free_within(0))) return *landings_.of(unit);
  const double patience = std::min(kPatienceSeconds, s_.mesh.all().timeout() / 4);
  if (slot != nullptr && free_within(patience)(*slot)) return *slot;
  return landings_.take(unit, free_within(patience));
}

bool GradBuffers::may_deadlock() {
  if (s_.config.keeps_gradients() || !s_.config.keeps_weights()) return false;
  if (!outside_calls_) outside_calls_ = s_.mesh.outside_calls();
  has_seen_outside_calls_ |= outside_calls_ != s_.mesh.outside_calls();
  return has_seen_outside_calls_ || engines_.use_count() > 2;
}

Buffer GradBuffers::scrap(size_t param) {
  if (scrap_.data() == nullptr) {
    size_t bytes = 1;
    for (size_t i = 0; i < s_.layout.param_count(); ++i) {
      const Param& each = s_.config.params[i];
      if (each.role == Role::kTrained)
        bytes = std::max(bytes, each.count() * size_of(each.dtype()));
    }
    scrap_ = s_.passing.source()(bytes);
  }
  return {scrap_.data(), s_.layout.placement(param).count, s_.config.params[param].dtype()};
}

void GradBuffers::drain(size_t unit, const std::function<void(size_t, Buffer)>& reduce) {
  const Unit& shape = s_.layout.units()[unit];
  std::byte* slot = slots_.take(unit).data;
  if (const Pool::Space* landing = landings_.of(unit)) {
    for (const Member& member : shape.trained()) {
      const Bucket& bucket = s_.layout.buckets()[member.bucket];
      s_.kernels().convert(bucket.at(landing->data + member.offset),
                           bucket.on_wire(slot + member.wire_offset), {}, s_.mesh.stream());
    }
    release(landings_, unit, shape.gradient_bytes);
  }
  for (const Member& member : shape.trained()) {
    reduce(member.bucket, s_.layout.buckets()[member.bucket].on_wire(slot + member.wire_offset));
  }
  release(slots_, unit, shape.wire_bytes);
  in_use_[unit] = nullptr;
}

// It keeps its slot, since the other ranks cannot know of this.
void GradBuffers::discard(size_t unit) {
  if (in_use_[unit] == nullptr) return;
  in_use_[unit]->free->record(s_.mesh.stream());
  landings_.give_back(unit);
  in_use_[unit] = nullptr;
}

void GradBuffers::end_pass() {
  if (outside_calls_) may_deadlock();
  outside_calls_.reset();
  has_lost_patience_ = false;
  ++pass_;
}

// To free a GPU's memory is to wait for all of its work, which other collectives may be holding up.
void GradBuffers::shed_landings() {
  if (casts_ || landings_.bytes() == 0 || may_deadlock()) return;
  s_.mesh.all().wait();
  landings_.clear();
}

void GradBuffers::release(Pool& pool, size_t unit, size_t bytes) {
  s_.poison(pool.of(unit)->data, bytes, s_.mesh.stream());
  pool.of(unit)->free->record(s_.mesh.stream());
  pool.of(unit)->pass = pass_;
  pool.give_back(unit);
}

}  // namespace shardwise
