// An engine on a few values that a test writes out.
#pragma once

#include "tests/support/ranks.hpp"
#include "tests/support/reference.hpp"

namespace shardwise::test {

struct SmallParam {
  const char* name;
  Values values;
  // Empty for a vector.
  std::vector<int64_t> shape = {};
  sw_dtype dtype = SW_F32;
  size_t group = 0;
};

class SmallModel {
 public:
  // Each parameter has a bucket to itself.
  SmallModel(const Rank& rank, int stage, std::vector<SmallParam> specs,
             std::vector<sw_optimizer> groups = {sgd(1)})
      : stream(rank.device),
        device_(rank.device),
        specs_(std::move(specs)),
        groups_(std::move(groups)) {
    for (SmallParam& spec : specs_) {
      if (spec.shape.empty()) spec.shape = {static_cast<int64_t>(spec.values.size())};
      initial_.push_back(encode(spec.dtype, spec.values));
      params.push_back({spec.name, spec.dtype, static_cast<int>(spec.shape.size()),
                        spec.shape.data(), initial_.back().data(), spec.group});
    }
    options.stage = stage;
    options.bucket_bytes = 1;
    options.groups = groups_.data();
    options.group_count = groups_.size();
  }

  sw_status try_create(sw_comm* comm) {
    sw_engine* engine = nullptr;
    const sw_status status =
        sw_engine_create(comm, params.data(), params.size(), sizeof(sw_param), &options, &engine);
    engine_.reset(engine);
    return status;
  }
  void create(sw_comm* comm) { sw::check(try_create(comm)); }
  operator sw_engine*() const { return engine_.get(); }  // NOLINT(google-explicit-constructor)

  Values weights(size_t param) const {
    const void* data = nullptr;
    sw::check(sw_engine_weights(*this, param, &data));
    return decode(specs_[param].dtype, stream.read(data, initial_[param].size()));
  }

  void add(size_t param, const Values& gradient) const {
    const Array array(device_, SW_F32, gradient);
    sw::check(sw_engine_add_grad(*this, param, array.data(), SW_F32, stream));
    stream.sync();
  }

  // A whole pass, with gradients for the first parameters.
  void backward(const std::vector<Values>& gradients) const {
    for (size_t i = 0; i < gradients.size(); ++i) add(i, gradients[i]);
    sw::check(sw_engine_backward_end(*this, stream));
  }

  sw_step_report step(double max_norm = 0) const {
    const sw_clipping clip = clipping(max_norm);
    sw::check(sw_engine_step(*this, &clip, stream));
    sw_step_report report = SW_STEP_REPORT_INIT;
    sw::check(sw_engine_wait(*this, &report));
    return report;
  }

  TestStream stream;
  std::vector<sw_param> params;
  sw_engine_options options = SW_ENGINE_OPTIONS_INIT;

 private:
  sw_device device_;
  std::vector<SmallParam> specs_;
  std::vector<sw_optimizer> groups_;
  std::vector<Bytes> initial_;
  sw::Engine engine_;
};

class EngineTest : public OnEachDevice {
 protected:
  using Body = std::function<void(const Rank&, sw_comm*, int stage)>;

  static void at_each_stage(int ranks, const Body& body) {
    run_staggered({device(), ranks}, [&](const Rank& rank, sw_comm* comm) {
      for (const int stage : {0, 1, 2}) {
        SCOPED_TRACE("stage " + std::to_string(stage));
        body(rank, comm, stage);
      }
    });
  }
};

}  // namespace shardwise::test
