// An engine's AdamW update alone, with 8-bit state and with fp32 state, on either device.
#pragma once

#include "kernel_cases.hpp"
#include "support.hpp"

namespace shardwise::bench {

class TimedUpdate {
 public:
  // Every tensor starts as `values` do, and has them as its gradient.
  TimedUpdate(sw_comm* comm, const std::vector<size_t>& counts, Elements values, int state_bits)
      : values_(values), count_(counts.size()) {
    const std::vector<int64_t> shapes(counts.begin(), counts.end());
    std::vector<std::string> names(count_);
    std::vector<sw_param> params;
    for (size_t i = 0; i < count_; ++i) {
      names[i] = std::to_string(i);
      params.push_back({names[i].c_str(), values.dtype, 1, &shapes[i], values.data, 0, 0, nullptr,
                        SW_TRAINED, 0});
    }
    sw_engine_options options = SW_ENGINE_OPTIONS_INIT;
    options.stage = 1;
    options.state_bits = state_bits;
    engine_ = sw::make_engine(comm, params, &options);
  }

  // Takes a step, and returns the seconds of its update.
  double step() const {
    sw_engine* engine = engine_.get();
    for (size_t i = count_; i-- > 0;) {
      sw::check(sw_engine_add_grad(engine, i, values_.data, values_.dtype, nullptr));
    }
    sw::check(sw_engine_backward_end(engine, nullptr));
    sw::check(sw_engine_norm(engine, nullptr, nullptr));
    sw::check(sw_engine_wait(engine, nullptr));
    return seconds_for([&] {
      sw::check(sw_engine_update(engine, nullptr, nullptr));
      sw::check(sw_engine_wait(engine, nullptr));
    });
  }

  std::vector<float> last_master(size_t count) const {
    std::vector<float> master(count);
    sw::check(
        sw_engine_read(engine_.get(), count_ - 1, "master", master.data(), 4 * count, nullptr));
    return master;
  }

 private:
  Elements values_;
  size_t count_;
  sw::Engine engine_;
};

// Returns each turn's seconds with 8 bits, and with 32. The communicator has one rank.
inline std::array<std::vector<double>, 2> race_updates(sw_comm* comm, const DeviceMemory& memory,
                                                       const std::vector<size_t>& counts,
                                                       sw_dtype dtype, int turns) {
  const std::shared_ptr<char> values = memory.random(std::ranges::max(counts), dtype, false, 1);
  const std::array rivals = {TimedUpdate(comm, counts, {values.get(), dtype}, 8),
                             TimedUpdate(comm, counts, {values.get(), dtype}, 32)};
  for (const TimedUpdate& rival : rivals) rival.step();
  const std::vector<float> narrow = rivals[0].last_master(counts.back());
  const std::vector<float> wide = rivals[1].last_master(counts.back());
  for (size_t i = 0; i < wide.size(); ++i) expect_near(narrow[i], wide[i], 0x1p-15, "a step");

  std::array<std::vector<double>, 2> times;
  for (int turn = 0; turn < turns; ++turn) {
    for (size_t k = 0; k < rivals.size(); ++k) times[k].push_back(rivals[k].step());
  }
  return times;
}

}  // namespace shardwise::bench
