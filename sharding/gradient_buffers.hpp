// Where whole gradients wait for their reduction.
#pragma once

#include "sharding/pool.hpp"
#include "sharding/setting.hpp"

namespace shardwise {

// Units take turns in slots of memory that peers can read, and all ranks give out the slots alike.
// A unit that gets a gradient while it has no slot, or in another type than the wire's, lands in
// private memory first. So any order of arrival works.
class GradientBuffers {
 public:
  // Collective.
  explicit GradientBuffers(const Setting& setting);

  // Gives a unit its slot ahead of its gradients. Every rank must do the same. The first does so if
  // one is free; the second adds one if need be, which blocks.
  bool try_reserve(size_t unit) { return casts_ || slots_.try_take(unit); }
  void reserve(size_t unit);

  // A parameter's gradient, ready for work on `stream`.
  Buffer open(size_t param, Stream stream);
  // The same for a gradient that is to be thrown away.
  Buffer scrap(size_t param);

  // On the engine's stream, moves a unit into its slot, has `reduce` queue its work for each
  // bucket, and frees what the unit had.
  void drain(size_t unit, const std::function<void(size_t bucket, Buffer whole)>& reduce);

  size_t bytes() const { return slots_.bytes() + landings_.bytes() + scrap_.bytes(); }

 private:
  void release(Pool& pool, size_t unit, size_t bytes);

  Setting s_;
  bool casts_;
  Pool slots_;
  Pool landings_;
  Memory scrap_;
};

}  // namespace shardwise
