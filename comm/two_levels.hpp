// Reduce-scatter and all-gather between machines, for any transport.
//
// A buffer has a *slice* for each of the W ranks, which is that rank's own. One ring of all ranks
// would pass (W - 1) / W of the buffer over each machine's link. Here a reduce-scatter takes two
// *levels*. Inside each machine, every slice is reduced to its owner's delegate there. Across the
// machines, the delegates' results are reduced to the owner. With M machines only (M - 1) / M of
// the buffer then crosses a link. An all-gather takes the same levels backwards.
//
// So a level names, for each slice, some *members* and one of them as the *root*. A transport need
// only reduce slices to their roots, and broadcast them from there.
#pragma once

#include <functional>

#include "comm/machines.hpp"

namespace shardwise {

// One level, as one rank sees it.
class Level {
 public:
  enum class Kind : uint8_t { kInside, kAcross };

  Level(Kind kind, const Machines& machines, int rank)
      : kind_(kind), machines_(machines), rank_(rank), here_(machines.of(rank)) {
    for (int step = 1; step <= machines.ranks(); ++step) {
      const int slice = (rank + step) % machines.ranks();
      if (is_inside() || machines.delegate(here_, slice) == rank) slices_.push_back(slice);
    }
  }

  bool is_inside() const { return kind_ == Kind::kInside; }
  // The slices of which this rank is a member. They start after its own, and end with that, so that
  // the ranks do not all turn to the same peer at once.
  const std::vector<int>& slices() const { return slices_; }

  // Each slice has this many members. Their numbers are the order in which their values are added.
  int size() const {
    return is_inside() ? static_cast<int>(machines_.members(here_).size()) : machines_.count();
  }
  // The rank that is a slice's member of this number.
  int member(int slice, int number) const {
    return is_inside() ? machines_.members(here_)[number] : machines_.delegate(number, slice);
  }
  // The number of this rank, which is the same for all its slices, and that of a slice's root.
  int own_number() const { return number_of(rank_); }
  int root_number(int slice) const { return number_of(root(slice)); }
  int root(int slice) const { return is_inside() ? machines_.delegate(here_, slice) : slice; }

 private:
  int number_of(int rank) const {
    return is_inside() ? machines_.local_rank(rank) : machines_.of(rank);
  }

  Kind kind_;
  const Machines& machines_;
  int rank_;
  int here_;
  std::vector<int> slices_;
};

// Moves the slices of one buffer. What a level leaves on its roots is the input of the next.
class LevelTransport {
 public:
  virtual ~LevelTransport() = default;

  virtual void reduce(const Level& level) = 0;
  virtual void broadcast(const Level& level) = 0;
  // Runs `next` when the level across, which was the last call, has brought its data. It need not
  // wait for that if later calls wait by themselves, as those on a stream do.
  virtual void after_crossing(const std::function<void()>& next) { next(); }
};

class TwoLevels {
 public:
  TwoLevels(const Machines& machines, int rank)
      : machines_(machines),
        inside_(Level::Kind::kInside, machines, rank),
        across_(Level::Kind::kAcross, machines, rank) {}

  const Machines& machines() const { return machines_; }
  const Level& inside() const { return inside_; }
  const Level& across() const { return across_; }

  void reduce_scatter(LevelTransport& transport) const {
    transport.reduce(inside_);
    transport.reduce(across_);
  }
  void all_gather(LevelTransport& transport) const {
    transport.broadcast(across_);
    transport.after_crossing([this, &transport] { transport.broadcast(inside_); });
  }

 private:
  const Machines& machines_;
  Level inside_;
  Level across_;
};

}  // namespace shardwise
