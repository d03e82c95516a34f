// An engine on a few values that a test writes out.
#pragma once

#include <utility>

#include "tests/engine/tensors.hpp"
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
  // Each parameter has a bucket and a unit to itself.
  SmallModel(const Rank& rank, int stage, std::vector<SmallParam> specs,
             std::vector<sw_optimizer> groups = {sgd(1)})
      : stream(rank.device), rank_(rank), specs_(std::move(specs)), groups_(std::move(groups)) {
    for (SmallParam& spec : specs_) {
      if (spec.shape.empty()) spec.shape = {static_cast<int64_t>(spec.values.size())};
      initial_.push_back(encode(spec.dtype, spec.values));
      params.push_back({spec.name, spec.dtype, static_cast<int>(spec.shape.size()),
                        spec.shape.data(), initial_.back().data(), spec.group, params.size(),
                        nullptr, SW_TRAINED, 0});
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

  void acquire(size_t unit, sw_pass pass) const {
    sw::check(sw_engine_acquire(*this, unit, pass, nullptr, nullptr, stream));
  }
  void release(size_t unit, sw_pass pass) const {
    sw::check(sw_engine_release(*this, unit, pass, stream));
  }

  void* address(size_t param) const {
    void* data = nullptr;
    sw::check(sw_engine_weights(*this, param, &data));
    return data;
  }
  // Of weights that are whole now.
  Values read(size_t param) const {
    return decode(specs_[param].dtype, stream.read(address(param), initial_[param].size()));
  }
  void write(size_t param, const Values& values) const {
    stream.write(address(param), encode(specs_[param].dtype, values));
  }

  // As a forward pass sees them.
  Values weights(size_t param) const {
    acquire(params[param].unit, SW_FORWARD);
    Values values = read(param);
    release(params[param].unit, SW_FORWARD);
    return values;
  }
  Values tensor(size_t param, const char* name) const {
    const bool is_step = std::string(name) == "step";
    return whole_tensor(*this, rank_, param, name, is_step ? 1 : specs_[param].values.size(),
                        is_step ? SW_I64 : SW_F32);
  }

  void set(size_t param, const char* name, const Values& values) const {
    const Bytes bytes = encode(SW_F32, values);
    sw::check(sw_engine_set_tensor(*this, param, name, bytes.data(), bytes.size(), 0, stream));
  }

  // To a unit that the caller has acquired.
  void give(size_t param, const Values& gradient) const {
    const Array array(rank_.device, SW_F32, gradient);
    sw::check(sw_engine_add_grad(*this, param, array.data(), SW_F32, stream));
    stream.sync();
  }

  // Acquires every unit for the rest of the backward pass.
  void open() const {
    if (std::exchange(is_open_, true)) return;
    for (const sw_param& param : params) acquire(param.unit, SW_BACKWARD);
  }
  void add(size_t param, const Values& gradient) const {
    open();
    give(param, gradient);
  }
  sw_status try_end() const {
    open();
    is_open_ = false;
    for (const sw_param& param : params) release(param.unit, SW_BACKWARD);
    return sw_engine_backward_end(*this, stream);
  }

  // A whole pass, with gradients for the first parameters.
  void backward(const std::vector<Values>& gradients) const {
    for (size_t i = 0; i < gradients.size(); ++i) add(i, gradients[i]);
    sw::check(try_end());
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
  const Rank& rank_;
  mutable bool is_open_ = false;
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
      for (const int stage : {0, 1, 2, 3}) {
        SCOPED_TRACE("stage " + std::to_string(stage));
        body(rank, comm, stage);
      }
    });
  }

  // 0 for none, 1 for the optimizer, 2 for the gradients too. It changes nothing on the host.
  static std::vector<int> offloads() {
    return on_host() ? std::vector{0, 2} : std::vector{0, 1, 2};
  }
  static void offload(SmallModel& model, int level) {
    model.options.move_params_to_cpu = level >= 1 ? 1 : 0;
    model.options.move_grads_to_cpu = level >= 2 ? 1 : 0;
  }
};

}  // namespace shardwise::test
