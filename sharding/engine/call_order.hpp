// Where the caller is in a step, and which calls may come next. Each `expect` throws an error that
// names the call that was due.
#pragma once

#include <array>
#include <set>

#include "sharding/config.hpp"

namespace shardwise {

enum class Phase : uint8_t {
  // The step has no gradients yet.
  kEmpty,
  kBackward,
  // After a pass with sync off, which reduced nothing.
  kLocal,
  kReduced,
  // After sw_engine_norm, and after sw_engine_clip.
  kMeasured,
  kClipped
};

class CallOrder {
 public:
  using Phases = std::initializer_list<Phase>;

  explicit CallOrder(const Config& config) : config_(config), holds_(config.unit_count()) {}

  Phase phase() const { return phase_; }
  void enter(Phase phase) { phase_ = phase; }
  bool is_between_steps() const {
    return phase_ == Phase::kEmpty && total_holds_[0] + total_holds_[1] == 0 && !in_scope;
  }

  // Whether the caller is between sw_engine_gather_begin and sw_engine_gather_end, and may write.
  bool in_scope = false;
  bool in_writable_scope = false;
  // The parameters that a load has begun to replace, and has not finished.
  std::set<size_t> damaged;

  // A unit is held once for each acquire that has had no release.
  void note_acquire(size_t unit, Pass pass);
  void note_release(size_t unit, Pass pass);
  size_t holds(size_t unit, Pass pass) const { return holds_[unit][static_cast<size_t>(pass)]; }
  bool is_held(size_t unit) const { return holds_[unit][0] + holds_[unit][1] > 0; }
  void check_unit(size_t unit) const;

  void expect_no_scope(const char* call) const;
  void expect_phase(const char* call, Phases allowed) const;
  // No scope is open, and the phase is one of these.
  void expect(const char* call, Phases allowed) const;
  // As `expect`, and the engine is not for inference.
  void expect_training(const char* call, Phases allowed) const;
  // The step can take more gradients.
  void expect_gradients(const char* call) const;
  void expect_no_backward(const char* call) const;
  // No parameter is damaged.
  void expect_intact(const char* call) const;
  void expect_released(const char* call, std::initializer_list<Pass> passes = {
                                             Pass::kForward, Pass::kBackward}) const;

 private:
  const Config& config_;
  Phase phase_ = Phase::kEmpty;
  std::vector<std::array<size_t, 2>> holds_;
  std::array<size_t, 2> total_holds_ = {};
};

}  // namespace shardwise
