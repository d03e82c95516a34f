// Where whole gradients wait for their reduction.
#pragma once

#include "sharding/context.hpp"
#include "sharding/pool.hpp"

namespace shardwise {

// Units take turns in slots of memory that peers can read, and all ranks give out the slots alike.
// A unit that gets a gradient while it has no slot, or in another type than the wire's, lands in
// private memory first. So any order of arrival works.
class GradBuffers {
 public:
  // Collective.
  explicit GradBuffers(const EngineContext& context);

  // Gives a unit its slot ahead of its gradients. Every rank must do the same. The first does so if
  // one is free; the second adds one if need be, which blocks.
  bool try_reserve(size_t unit) { return casts_ || slots_.try_take(unit); }
  void reserve(size_t unit);

  // The memory of a unit's gradients, ready for work on `stream`.
  std::byte* open(size_t unit, Stream stream);
  // That memory, or null if the unit has had no gradient.
  std::byte* in_use(size_t unit) const {
    return in_use_[unit] != nullptr ? in_use_[unit]->data : nullptr;
  }
  // For a parameter's gradient that is to be thrown away.
  Buffer scrap(size_t param);

  // On the engine's stream, moves a unit into its slot, has `reduce` queue its work for each
  // bucket, and frees what the unit had.
  void drain(size_t unit, const std::function<void(size_t bucket, Buffer whole)>& reduce);
  // Frees what a unit had, without a reduction.
  void discard(size_t unit);
  void end_pass();
  // Frees the private memory, once all units are drained. It blocks.
  void shed_landings();

  size_t bytes() const { return slots_.bytes() + landings_.bytes() + scrap_.bytes(); }

 private:
  const Pool::Space& choose(size_t unit);
  bool may_deadlock();
  void release(Pool& pool, size_t unit, size_t bytes);

  EngineContext s_;
  bool casts_;
  Pool slots_;
  Pool landings_;
  // Where each unit's gradients are, once it has any.
  std::vector<const Pool::Space*> in_use_;
  Memory scrap_;

  uint64_t pass_ = 1;
  // Mesh::outside_calls at the first gradient of this pass.
  std::optional<uint64_t> outside_calls_;
  bool has_seen_outside_calls_ = false;
  bool has_lost_patience_ = false;
  // Its count tells how many engines the process has.
  std::shared_ptr<void> engines_;
};

}  // namespace shardwise
