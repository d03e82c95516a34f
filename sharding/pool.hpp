// A pool of buffers, called slots, in which units take turns.
#pragma once

#include <deque>

#include "sharding/arena.hpp"
#include "sharding/plan.hpp"

namespace shardwise {

// A pool's choices depend only on the order of its calls, so ranks that make the same calls on
// pools of shared memory get slots that correspond.
class Pool {
 public:
  struct Slot {
    // Null after `vacate`, until `memory_of`.
    std::byte* data;
    size_t bytes;
    // The pool's user records this event after its last work on the slot, and notes in which
    // backward pass that was.
    std::unique_ptr<Event> free;
    uint64_t pass = 0;
    bool taken = false;
    // The smallest need that it serves.
    size_t least = 0;
  };
  using Filter = std::function<bool(const Slot&)>;

  Pool(Device& device, MemorySource source, const PoolShape& shape);

  // The unit's slot, or null.
  Slot* of(size_t unit) const { return slot_of_[unit]; }

  // These three leave a unit the slot that it has already. This one takes the smallest free slot
  // that fits and that `accepts` allows, if there is one.
  bool try_take(size_t unit, const Filter& accepts = nullptr);
  // As try_take, but adds a slot of just the unit's size if there is none.
  Slot& take(size_t unit, const Filter& accepts = nullptr);
  // As take, but a slot that it adds fits later units too.
  Slot& take_in_rotation(size_t unit);

  void give_back(size_t unit);
  // Adds slots, for ever smaller units, until it has this many or one for each.
  void widen(size_t slots);
  // Frees the slots of a pool that started without any. None is taken or being worked on.
  void clear();
  // Frees the memory of all slots, which stay as they are otherwise. None is being worked on.
  void vacate();
  // A slot's memory, which it gets anew if it has been vacated.
  std::byte* memory_of(Slot& slot);
  const std::vector<Arena>& allocations() const { return memory_; }
  // Makes the next use of every slot wait for the work now on `stream`.
  void record_all(Stream stream);
  size_t bytes() const;

 private:
  void add(const std::vector<size_t>& sizes);
  Slot& grow(size_t unit, size_t bytes);

  Device& device_;
  MemorySource source_;
  std::vector<size_t> needs_;
  std::vector<size_t> ranked_;
  bool is_permanent_;
  size_t initial_slots_;
  std::vector<Arena> memory_;
  std::deque<Slot> slots_;
  std::vector<Slot*> slot_of_;
  const Slot* latest_ = nullptr;
};

}  // namespace shardwise
