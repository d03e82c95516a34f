// Where the caller is in a step, and which calls may come next. Each `expect` throws an error that
// names the call that was due.
#pragma once

#include <array>

#include "sharding/config.hpp"

namespace shardwise {

enum class Phase : uint8_t {
  kEmpty,
  kBackward,
  // After a pass that reduced nothing.
  kLocal,
  kReduced,
  kMeasured,
  kClipped
};

class CallOrder {
 public:
  using Phases = std::initializer_list<Phase>;

  explicit CallOrder(const Config& config) : config_(config), holds_(config.unit_count()) {}

  Phase phase() const { return phase_; }
  void enter(Phase phase) { phase_ = phase; }
  void set_in_scope(bool in_scope) { in_scope_ = in_scope; }
  bool in_scope() const { return in_scope_; }

  void note_acquire(size_t unit, Pass pass);
  void note_release(size_t unit, Pass pass);
  size_t holds(size_t unit, Pass pass) const { return holds_[unit][static_cast<size_t>(pass)]; }
  bool is_held(size_t unit) const { return holds_[unit][0] + holds_[unit][1] > 0; }
  bool holds_any() const { return total_holds_[0] + total_holds_[1] > 0; }
  void check_unit(size_t unit) const;

  void expect_no_scope(const char* call) const;
  // No scope is open, and the phase is one of these.
  void expect(const char* call, Phases allowed) const;
  // The same, for a call that is only for training.
  void expect_training(const char* call, Phases allowed) const;
  void expect_gradients(const char* call) const;
  void expect_no_backward(const char* call) const;
  void expect_released(const char* call, std::initializer_list<Pass> passes = {
                                             Pass::kForward, Pass::kBackward}) const;

 private:
  const Config& config_;
  Phase phase_ = Phase::kEmpty;
  bool in_scope_ = false;
  std::vector<std::array<size_t, 2>> holds_;
  std::array<size_t, 2> total_holds_ = {};
};

template <class... Parts>
[[noreturn]] void out_of_order(const char* call, const Parts&... reason) {
  fail(Status::kOrder, call, " is out of order, because ", reason...);
}

}  // namespace shardwise
