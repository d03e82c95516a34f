#include "sharding/engine/call_order.hpp"

#include <algorithm>

namespace shardwise {

void CallOrder::note_acquire(size_t unit, Pass pass) {
  ++total_holds_[static_cast<size_t>(pass)];
  ++holds_[unit][static_cast<size_t>(pass)];
}

void CallOrder::note_release(size_t unit, Pass pass) {
  --total_holds_[static_cast<size_t>(pass)];
  --holds_[unit][static_cast<size_t>(pass)];
}

void CallOrder::check_unit(size_t unit) const {
  require(unit < holds_.size(), "there is no unit ", unit, ": the engine has ", holds_.size());
}

void CallOrder::expect_no_scope(const char* call) const {
  if (in_scope) out_of_order(call, "a scope is open: call sw_engine_gather_end first");
}

void CallOrder::expect(const char* call, Phases allowed) const {
  expect_no_scope(call);
  expect_phase(call, allowed);
}

void CallOrder::expect_phase(const char* call, Phases allowed) const {
  if (std::find(allowed.begin(), allowed.end(), phase_) != allowed.end()) return;
  constexpr std::array kExpected = {
      "there are no gradients yet: make a backward pass and call sw_engine_backward_end first",
      "a backward pass is under way: call sw_engine_backward_end first",
      "the gradients are not reduced: call sw_engine_set_sync with 1, and end one more pass",
      "the norm is not known yet: call sw_engine_norm first, or sw_engine_step for both",
      "the norm has been taken: call sw_engine_update or sw_engine_skip first",
      "the gradients are clipped: call sw_engine_update first"};
  out_of_order(call, kExpected.at(static_cast<size_t>(phase_)));
}

void CallOrder::expect_training(const char* call, Phases allowed) const {
  if (config_.inference) out_of_order(call, "this engine was created for inference");
  expect(call, allowed);
}

void CallOrder::expect_gradients(const char* call) const {
  expect_training(call, {Phase::kEmpty, Phase::kBackward, Phase::kLocal, Phase::kReduced});
}

void CallOrder::expect_no_backward(const char* call) const {
  expect(call, {Phase::kEmpty, Phase::kLocal, Phase::kReduced, Phase::kMeasured, Phase::kClipped});
}

void CallOrder::expect_intact(const char* call) const {
  if (damaged.empty()) return;
  out_of_order(call, "a load stopped midway and may have damaged ",
               config_.params[*damaged.begin()].title(),
               ": call sw_checkpoint_load for a whole checkpoint first");
}

void CallOrder::expect_released(const char* call, std::initializer_list<Pass> passes) const {
  for (const Pass pass : passes) {
    for (size_t unit = 0; total_holds_[static_cast<size_t>(pass)] > 0; ++unit) {
      if (holds(unit, pass) == 0) continue;
      out_of_order(call, "unit ", unit, " is acquired for ", name_of(pass),
                   ": call sw_engine_release first");
    }
  }
}

}  // namespace shardwise
