// Guesses which unit is acquired next, from what followed before.
#pragma once

#include <map>

#include "sharding/config.hpp"

namespace shardwise {

// The predictor looks at the last two acquires, which tells apart the two calls of a module and a
// forward pass from its recomputation. Ranks that make the same calls get the same guesses.
class PrefetchPredictor {
 public:
  PrefetchPredictor(size_t units, bool has_backward) : units_(units), has_backward_(has_backward) {}

  // Notes an acquire, and predicts the next. Without history, units go in the order of their
  // numbers.
  std::optional<size_t> after(size_t unit, Pass pass) {
    remember(unit);
    recent_ = {recent_.second, std::pair(unit, pass)};
    const auto known = followers_.find(recent_);
    if (known != followers_.end()) return known->second;
    if (pass == Pass::kBackward) return unit > 0 ? std::optional(unit - 1) : std::nullopt;
    if (unit + 1 < units_) return unit + 1;
    return has_backward_ ? std::optional(unit) : std::nullopt;
  }

  // A pass or a step is over. Nothing is gathered across that, since the weights may change.
  void end_sequence() {
    remember(std::nullopt);
    recent_ = {};
  }

 private:
  using Acquire = std::optional<std::pair<size_t, Pass>>;

  void remember(std::optional<size_t> follower) {
    if (recent_.second) followers_[recent_] = follower;
  }

  size_t units_;
  bool has_backward_;
  std::pair<Acquire, Acquire> recent_;
  std::map<std::pair<Acquire, Acquire>, std::optional<size_t>> followers_;
};

}  // namespace shardwise
