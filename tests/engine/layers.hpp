// An engine for equal layers of bf16 with AdamW, whose steps take them in order.
#pragma once

#include "tests/support/ranks.hpp"

namespace shardwise::test {

class Layers {
 public:
  Layers(const Rank& rank, const char* preset, size_t count, int64_t each)
      : stream(rank.device), rank_(rank), each_(each), names_(count) {
    sw::check(sw_preset_apply(preset, &options));
    options.bucket_bytes = 2 * each;
    for (size_t i = 0; i < count; ++i) {
      names_[i] = std::to_string(i);
      params_.push_back(
          {names_[i].c_str(), SW_BF16, 1, &each_, nullptr, 0, i, nullptr, SW_TRAINED, 0});
    }
  }

  void create(sw_comm* comm) { engine_ = sw::make_engine(comm, params_, &options); }
  operator sw_engine*() const { return engine_.get(); }  // NOLINT(google-explicit-constructor)

  // `compute` is called while each unit is acquired.
  void step(const std::function<void(size_t, sw_pass)>& compute = [](size_t, sw_pass) {}) const {
    for (const sw_pass pass : {SW_FORWARD, SW_BACKWARD}) {
      for (size_t i = 0; i < params_.size(); ++i) {
        const size_t unit = pass == SW_FORWARD ? i : params_.size() - 1 - i;
        sw::check(sw_engine_acquire(*this, unit, pass, nullptr, nullptr, stream));
        compute(unit, pass);
        if (pass == SW_BACKWARD) {
          void* zeros = nullptr;
          sw::check(sw_engine_grad_buffer(*this, unit, &zeros, nullptr, stream));
          sw::check(sw_engine_grad_ready(*this, unit, stream));
        }
        sw::check(sw_engine_release(*this, unit, pass, stream));
      }
    }
    sw::check(sw_engine_backward_end(*this, stream));
    sw::check(sw_engine_step(*this, nullptr, stream));
    sw::check(sw_engine_wait(*this, nullptr));
  }

  struct Plan {
    sw_memory_report memory = SW_MEMORY_REPORT_INIT;
    uint64_t sent = 0;
  };
  Plan plan() const {
    Plan plan;
    sw::check(sw_plan(params_.data(), params_.size(), sizeof(sw_param), &options, rank_.device,
                      rank_.size, &plan.memory, &plan.sent));
    return plan;
  }

  Plan plan_between_machines(int machine_ranks) const {
    Plan plan;
    sw::check(sw_plan_machines(params_.data(), params_.size(), sizeof(sw_param), &options,
                               rank_.device, rank_.size, machine_ranks, &plan.memory, &plan.sent));
    return plan;
  }

  sw_memory_report memory() const {
    sw_memory_report report = SW_MEMORY_REPORT_INIT;
    sw::check(sw_engine_memory(*this, &report));
    return report;
  }

  sw_phase_report phase(sw_phase which) const {
    sw_phase_report report = SW_PHASE_REPORT_INIT;
    sw::check(sw_engine_phase(*this, which, &report));
    return report;
  }

  TestStream stream;
  sw_engine_options options = SW_ENGINE_OPTIONS_INIT;

 private:
  const Rank& rank_;
  int64_t each_;
  std::vector<std::string> names_;
  std::vector<sw_param> params_;
  sw::Engine engine_;
};

}  // namespace shardwise::test
