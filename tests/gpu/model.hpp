// An engine on a GPU, whose steps are queued without waiting.
#pragma once

#include "tests/gpu/support.hpp"
#include "tests/support/reference.hpp"

namespace shardwise::test {

// bf16 tensors with AdamW.
class Model {
 public:
  Model(sw_comm* comm, int stage, const std::vector<size_t>& counts, size_t per_unit,
        sw_engine_options options = SW_ENGINE_OPTIONS_INIT)
      : stream(SW_DEVICE_CUDA), shapes_(counts.begin(), counts.end()), names_(counts.size()) {
    for (size_t i = 0; i < counts.size(); ++i) {
      names_[i] = std::to_string(i);
      params_.push_back({names_[i].c_str(), SW_BF16, 1, &shapes_[i], nullptr, 0, i / per_unit,
                         nullptr, SW_TRAINED, 0});
    }
    options.stage = stage;
    engine_ = sw::make_engine(comm, params_, &options);
    uint64_t sent = 0;
    sw::check(sw_plan(params_.data(), params_.size(), sizeof(sw_param), &options, SW_DEVICE_CUDA,
                      sw_comm_size(comm), &plan, &sent));
  }

  // Each parameter gets the same `gradient`, or zeros without one.
  void queue_pass(const void* gradient = nullptr) const {
    for (size_t unit = params_.back().unit + 1; unit-- > 0;) {
      sw::check(sw_engine_acquire(engine(), unit, SW_BACKWARD, nullptr, nullptr, stream));
      std::vector<sw_gradient> items;
      for (size_t i = params_.size(); i-- > 0;) {
        if (params_[i].unit != unit) continue;
        items.push_back({i, gradient, SW_BF16, 1});
        void* zeros = nullptr;
        if (gradient == nullptr)
          sw::check(sw_engine_grad_buffer(engine(), i, &zeros, nullptr, stream));
      }
      sw::check(sw_engine_add_grads(engine(), items.data(), items.size(), sizeof items[0], stream));
      sw::check(sw_engine_release(engine(), unit, SW_BACKWARD, stream));
    }
    sw::check(sw_engine_backward_end(engine(), stream));
  }
  void queue_step(const void* gradient = nullptr) const {
    queue_pass(gradient);
    const sw_clipping clip = clipping(1);
    sw::check(sw_engine_step(engine(), &clip, stream));
  }
  void wait() const { sw::check(sw_engine_wait(engine(), nullptr)); }
  sw_engine* engine() const { return engine_.get(); }

  TestStream stream;
  sw_memory_report plan = SW_MEMORY_REPORT_INIT;

 private:
  std::vector<int64_t> shapes_;
  std::vector<std::string> names_;
  std::vector<sw_param> params_;
  sw::Engine engine_;
};

}  // namespace shardwise::test
