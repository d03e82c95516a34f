// The order in which all ranks reduce their units, and how stage 3 learns it. It is pure logic.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

namespace shardwise {

// One reduction of a pass.
struct Turn {
  // The lead of a unit that is open from the start of the pass, as one that encloses the others.
  static constexpr size_t kFromStart = SIZE_MAX;

  size_t unit;
  // The unit *opens*, which is to say that it may get gradients, so many turns before its own.
  size_t lead = 0;

  bool operator==(const Turn&) const = default;
  // The index of the turn before which it opens, if its own is `index`.
  size_t opens_at(size_t index) const { return lead < index ? index - lead : 0; }
};

// Returns the indices of the turns in the order in which they open.
std::vector<size_t> opening_order(std::span<const Turn> turns);
size_t most_open_units(std::span<const Turn> turns);

// An order that has room for the recent passes of every rank. A *trace* is the turns that one rank
// would have taken in a pass if it had been alone. A unit may have several.
class ReductionOrder {
 public:
  explicit ReductionOrder(std::vector<Turn> expected)
      : turns_(std::move(expected)), idle_passes_(turns_.size()) {}

  const std::vector<Turn>& turns() const { return turns_; }
  // Whether leaving out turns gives the trace.
  bool covers(std::span<const Turn> trace) const;
  // Takes the order of the trace. A turn that the trace lacks stays behind the one that it
  // followed.
  void adopt(std::span<const Turn> trace);
  // Takes the most turns that any rank has needed for each unit in a pass, and drops those that
  // have been idle for some passes.
  void drop_idle(std::span<const uint32_t> needed);

 private:
  std::vector<Turn> turns_;
  std::vector<int> idle_passes_;
};

}  // namespace shardwise
