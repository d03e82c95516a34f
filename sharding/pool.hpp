// Spaces of memory that units take turns in.
#pragma once

#include <deque>

#include "sharding/arena.hpp"
#include "sharding/plan.hpp"

namespace shardwise {

// Its choices depend only on the order of its calls, so ranks that make the same calls on pools of
// shared memory get spaces that correspond.
class Pool {
 public:
  struct Space {
    std::byte* data;
    size_t bytes;
    // For the pool's user to record after the last work on the space.
    std::unique_ptr<Event> free;
    // Also the user's: the pass in which it did that.
    uint64_t pass = 0;
    bool taken = false;
    // The smallest need that it serves.
    size_t least = 0;
  };
  using Filter = std::function<bool(const Space&)>;

  Pool(Device& device, Source source, const PoolShape& shape);

  // Null if the unit has none.
  Space* of(size_t unit) const { return space_of_[unit]; }

  // These keep the space that a unit has already.
  bool try_take(size_t unit, const Filter& accepts = nullptr);
  // If no space fits, adds one of just that size.
  Space& take(size_t unit, const Filter& accepts = nullptr);
  // Also adds one if fewer than `spare` would be left, and makes it fit later units too.
  Space& take_in_rotation(size_t unit, size_t spare);

  void give_back(size_t unit);
  // Frees the spaces of a pool that started without any. None is taken or being worked on.
  void clear();
  size_t bytes() const;

 private:
  void add(const std::vector<size_t>& sizes);
  Space& grow(size_t unit, size_t bytes);

  Device& device_;
  Source source_;
  std::vector<size_t> needs_;
  std::vector<size_t> ranked_;
  bool is_permanent_;
  size_t first_spaces_;
  std::vector<Arena> memory_;
  std::deque<Space> spaces_;
  std::vector<Space*> space_of_;
  const Space* latest_ = nullptr;
};

}  // namespace shardwise
