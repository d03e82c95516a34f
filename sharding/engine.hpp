// The engine keeps the caller's calls in a valid order, and its parts in step across streams.
#pragma once

#include <set>

#include "sharding/call_order.hpp"
#include "sharding/grads/norm.hpp"
#include "sharding/grads/reducer.hpp"
#include "sharding/io/full_weights.hpp"
#include "sharding/io/local_state.hpp"
#include "sharding/optim/skip_monitor.hpp"
#include "sharding/weights/gatherer.hpp"

namespace shardwise {

// As sw_engine, whose functions say what each method does.
class Engine {
 public:
  // `config` is from agree_on_config.
  Engine(Communicator& comm, Config config, Stream stream);
  ~Engine();

  // engine.cpp: life and insight.
  void wait();
  void join(Stream stream) {
    between_passes(stream, [] {});
  }
  // After wait.
  StepReport report(uint8_t* stepped) const;
  // After wait. Throws kDiverged for steps that graphs have replayed.
  void check_replays();
  MemoryUse memory() const;
  void set_profiling(bool on) { profiler_.set_timing(on); }
  // Waits, so that it is up to date.
  const Profiler& profile();
  DeviceKind device() const { return mesh_.device().kind(); }

  // engine_passes.cpp
  void* acquire(size_t unit, Pass pass, void* into, Stream stream);
  void release(size_t unit, Pass pass, Stream stream);
  void* weights(size_t param) const;
  // The parameter's offset, and its unit's size.
  std::pair<size_t, size_t> locate(size_t param) const;
  void sync_buffers(Stream stream);
  // Returns the buffer, and whether to add to it. With `zero`, that is always right.
  Reducer::Destination grad_buffer(size_t param, bool zero, Stream stream);
  void add_grad(size_t param, const void* grad, Dtype dtype, Stream stream);
  void grad_ready(size_t param, Stream stream);
  void add_grads(std::span<const Gradient> gradients, Stream stream);
  size_t grad_bucket(size_t param) const;
  void backward_end(Stream stream);
  const std::vector<size_t>& grad_order() const;
  void find_used(uint8_t* used, Stream stream);
  void set_sync(bool sync);
  void add_weight(double weight);
  bool next_batch(bool has_batch);
  void end_batches() { discards_ = false; }

  // engine_step.cpp
  const float* loss_scale() const { return &grad_norm_.scaler()->progress.scale; }
  void unscale(const float* scale, Stream stream);
  void step(const Clipping& clipping, Stream stream);
  void norm(double* norm, Stream stream);
  void clip(const Clipping& clipping, Stream stream);
  void update(const Clipping& clipping, Stream stream);
  void skip(Stream stream);

  // engine_graphs.cpp
  void set_optimizer(size_t group, const Optimizer& optimizer);

  // engine_state.cpp
  void add_state(const std::string& name);
  ShardView shard(size_t param, const std::string& name);
  void reconcile(Stream stream);
  void get_tensor(size_t param, const std::string& name, Buffer values, int root, Stream stream);
  void set_tensor(size_t param, const std::string& name, ConstBuffer values, int root,
                  Stream stream);
  void gather_begin(size_t unit, bool writable, Stream stream);
  void gather_end(Stream stream);
  size_t local_bytes() { return LocalState(state()).bytes(); }
  void export_state(Buffer to, Stream stream);
  void import_state(ConstBuffer from, Stream stream);

  // For whatever saves or loads all of the state. Both wait until the engine is idle.
  EngineState pause_to_read(const char* call, Stream stream);
  EngineState pause_between_steps(const char* call, Stream stream);
  EngineState pause_to_replace(const char* call, Stream stream);
  EngineState state() {
    return {context_, tensors_, state_, &grad_norm_.scaler()->progress, changes_};
  }
  // The engine does not step or give out weights while any parameter is spoiled: partly replaced.
  const std::set<size_t>& spoiled() const { return spoiled_; }
  void spoil(const std::vector<size_t>& params);
  // Runs `finish`, after which these parameters' lasting tensors are whole, forgets the gradients,
  // and brings the weights up to date. Collective and blocking.
  void restore(const std::vector<size_t>& params, Stream stream,
               const std::function<void()>& finish);

 private:
  using Work = std::function<void()>;

  // From the first capture on.
  struct Graphs {
    // Follows all of the engine's work, in graphs or not.
    std::unique_ptr<Event> edge;
    // A stream that is never captured.
    Owner aside;
    bool is_in_step = false;
    // Of the latest capture.
    bool has_whole_step = false;
  };

  // The order of calls, unless the engine has failed.
  const CallOrder& order() const;
  // For work that changes nothing if it throws an error that is not fatal.
  void attempt(Stream stream, const Work& work);
  // For work that the other ranks count on, so that any error is fatal.
  void commit(Stream stream, const Work& work);
  // The same on the caller's stream, after the engine's work so far and before any later.
  void between_passes(Stream stream, const Work& work);
  // For the part of an attempt after which there is no way back.
  static void fatally(const Work& work);
  void settle() noexcept;
  // The work now on `stream` changes the state.
  void note_change(Stream stream);

  // engine_graphs.cpp
  bool is_between_steps() const;
  bool is_captured() const;
  void before_call(Stream stream);
  void after_call();
  void begin_capture(Stream stream);
  void end_captured_step(Stream stream);
  void send_settings();

  void expect_gradient(const char* call, size_t param) const;
  ConstBuffer checked_gradient(size_t param, const void* grad, Dtype dtype) const;
  void expect_all_gradients(const char* call);
  void expect_intact(const char* call) const;
  void expect_weight(const char* call) const;
  void expect_fused(const char* call) const;
  void measure(Stream stream);
  void apply(const Clipping& clipping, Stream stream);
  void check_skips(Stream stream);
  // Whether the caller may write to master shards in this step, and whether it may be doing so now.
  // Then a master that differs from the weights is newer than they are.
  bool lends_masters() const;
  bool are_masters_open() const { return order_.phase() == Phase::kClipped && lends_masters(); }
  void reconcile_all(Stream stream);
  void publish_masters(Stream stream);
  void end_step();
  void check_transfer(const char* call, size_t param, const std::string& name, ConstBuffer values,
                      bool is_input, int root, Stream stream);
  EngineState pause(Stream stream);

  Config config_;
  Layout layout_;
  Mesh mesh_;
  Profiler profiler_;
  TransientMemory passing_;
  EngineContext context_;
  Weights weights_;
  Gatherer gatherer_;
  GradShards sums_;
  Reducer reducer_;
  GradNorm grad_norm_;
  SkipMonitor skips_;
  OptimizerState state_;
  Updater updater_;
  TensorIo tensors_;
  std::optional<FullWeights> full_weights_;
  std::optional<Graphs> graphs_;

  std::unique_ptr<Event> changed_;
  uint64_t changes_ = 0;
  std::set<size_t> spoiled_;

  CallOrder order_;
  bool has_named_missing_ = false;
  // Whether this rank has no batch.
  bool discards_ = false;
  // Of this step: whether it has had a pass that counts, and the weight that was stated.
  bool has_real_pass_ = false;
  std::optional<double> weight_;
  bool has_report_ = false;
  bool has_lent_masters_ = false;
  std::optional<Error> failure_;
  // CUDA would drop the work that is queued when the program ends.
  std::optional<AtExit> at_exit_;
};

}  // namespace shardwise
