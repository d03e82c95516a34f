// Where whole gradients wait for their reduction.
#pragma once

#include "sharding/grads/idle_pages.hpp"
#include "sharding/pool.hpp"

namespace shardwise {

// A unit is reduced from a *shared* slot, which peers can read. Units take turns in those, and all
// ranks give them out alike. A unit that gets a gradient while it has no shared slot, or in another
// type than the wire's, waits in a *private* slot, and is copied when its turn comes. So the
// gradients may arrive in any order.
class GradBuffers {
 public:
  // How `open` waits for a slot whose last reduction is still running.
  enum class Wait : uint8_t {
    // The caller's stream waits, for as long as it takes.
    kOnStream,
    // The calling thread waits for a limited time, and then takes more memory.
    kBounded
  };

  // Collective.
  GradBuffers(EngineContext& context, IdlePages& pages);

  // Every rank must make these two calls alike.
  // Gives a unit its shared slot ahead of its gradients, if one is free.
  bool try_reserve(size_t unit) { return casts_ || shared_.try_take(unit); }
  // Makes room for so many units to take gradients at a time. It blocks if it has to add a slot.
  void make_room(size_t open_units);

  // The memory of a unit's gradients, ready for work on `stream`.
  std::byte* open(size_t unit, Wait wait, Stream stream);
  // The memory that `open` gave, or null if the unit has had no gradient.
  std::byte* in_use(size_t unit) const {
    return in_use_[unit] != nullptr ? in_use_[unit]->data : nullptr;
  }
  // Memory for a parameter's gradient that is to be thrown away.
  Buffer scratch(size_t param);

  // On the engine's stream, moves a unit into its shared slot, has `reduce` queue its work for each
  // bucket, and frees the unit's slots.
  void drain(size_t unit, const std::function<void(size_t bucket, Buffer whole)>& reduce);
  // Forgets a unit's gradients, without a reduction.
  void discard(size_t unit);
  void end_pass();
  // Frees the private slots that early gradients took, once all units are drained. It blocks.
  void free_private_slots();

  // At stage 3 these two lend the slots' memory to the activations, until the slots are used again.
  // On the host, gives their pages to the system, unless they hold gradients.
  void give_back_pages();
  // Returns what is the allocator's. The caller's stream has waited for the engine's.
  void return_to_allocator();

  size_t bytes() const { return shared_.bytes() + private_.bytes() + scratch_.bytes(); }
  // The bytes that those two can lend.
  size_t idle_bytes() const;

 private:
  // Whether a pool's memory is the allocator's.
  bool is_borrowed(const Pool& pool) const;
  Pool::Slot& choose(size_t unit, Wait wait);
  void release(Pool& pool, size_t unit, size_t bytes);

  EngineContext& ctx_;
  IdlePages& pages_;
  bool casts_;
  Pool shared_;
  Pool private_;
  // Where each unit's gradients are, once it has any.
  std::vector<Pool::Slot*> in_use_;
  Memory scratch_;
  uint64_t pass_ = 1;
  // Whether a bounded wait has run out in this pass. The rest of the pass then does not wait.
  bool has_timed_out_ = false;
};

}  // namespace shardwise
