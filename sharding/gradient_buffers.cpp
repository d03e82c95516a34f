#include "sharding/gradient_buffers.hpp"

namespace shardwise {

GradientBuffers::GradientBuffers(const Setting& setting)
    : s_(setting),
      casts_(casts_gradients(s_.layout)),
      slots_(s_.device(), shared(s_.mesh.all()), slot_pool(s_.config, s_.layout)),
      landings_(s_.device(), local(s_.device()), landing_pool(s_.config, s_.layout)) {
  for (const Bucket& bucket : s_.layout.buckets()) {
    if (bucket.role == Role::kTrained) s_.mesh.all().reserve_sources(bucket.on_wire(nullptr));
  }
}

// With no slot to spare, each unit would wait for the reduction of the one before it.
void GradientBuffers::reserve(size_t unit) {
  if (!casts_) slots_.take_in_rotation(unit, 1);
}

Buffer GradientBuffers::open(size_t param, Stream stream) {
  const Placement& place = s_.layout.placement(param);
  const bool in_slot = !casts_ && !landings_.of(place.unit) && slots_.of(place.unit);
  const Pool::Space& space = in_slot ? *slots_.of(place.unit) : landings_.take(place.unit);
  space.free->hold(stream);
  return {space.data + place.unit_offset, place.count, s_.config.params[param].dtype};
}

Buffer GradientBuffers::scrap(size_t param) {
  if (scrap_.data() == nullptr) {
    size_t bytes = 1;
    for (size_t i = 0; i < s_.layout.param_count(); ++i) {
      const Param& each = s_.config.params[i];
      if (each.role == Role::kTrained) bytes = std::max(bytes, each.count() * size_of(each.dtype));
    }
    scrap_ = s_.device().allocate(bytes);
  }
  return {scrap_.data(), s_.layout.placement(param).count, s_.config.params[param].dtype};
}

void GradientBuffers::drain(size_t unit, const std::function<void(size_t, Buffer)>& reduce) {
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
}

void GradientBuffers::release(Pool& pool, size_t unit, size_t bytes) {
  s_.poison(pool.of(unit)->data, bytes);
  pool.of(unit)->free->record(s_.mesh.stream());
  pool.give_back(unit);
}

}  // namespace shardwise
