// The engine keeps the caller's calls in a valid order, and its parts in step across streams.
#pragma once

#include <optional>

#include "sharding/tally.hpp"
#include "sharding/updater.hpp"

namespace shardwise {

struct MemoryUse {
  size_t weights;
  size_t gradients;
  size_t optimizer;
};

// As sw_engine, whose functions say what each method does.
class Engine {
 public:
  // `config` is from agree_on_config.
  Engine(Communicator& comm, Config config, Stream stream);
  ~Engine();

  const void* weights(size_t param) const;

  // Returns the buffer, and whether to add to it. With `zero`, that is always right.
  Reducer::Destination grad_buffer(size_t param, bool zero, Stream stream);
  void add_grad(size_t param, const void* grad, Dtype dtype, Stream stream);
  void grad_ready(size_t param, Stream stream);
  void backward_end(Stream stream);

  void set_optimizer(size_t group, const Optimizer& optimizer);
  void step(const Clipping& clipping, Stream stream);
  void norm(double* norm, Stream stream);
  void update(const Clipping& clipping, Stream stream);
  void skip();

  void wait();
  // After wait.
  Verdict verdict() const;
  MemoryUse memory() const { return {weights_.bytes(), reducer_.bytes(), updater_.bytes()}; }

 private:
  enum class Phase : uint8_t { kEmpty, kBackward, kReduced, kMeasured };

  void expect(const char* call, std::initializer_list<Phase> allowed) const;
  void expect_gradient(const char* call, size_t param) const;
  void check_param(size_t param) const;
  void apply(const Clipping& clipping, Stream stream);
  void drain();
  void settle() noexcept;
  template <class Work>
  void advance(Phase next, Stream stream, const Work& work);
  template <class Work>
  void between_passes(Phase next, Stream stream, const Work& work);

  Config config_;
  Layout layout_;
  Mesh mesh_;
  Weights weights_;
  Reducer reducer_;
  Tally tally_;
  Updater updater_;

  Phase phase_ = Phase::kEmpty;
  bool has_verdict_ = false;
  std::optional<Error> failure_;
  std::unique_ptr<Event> handoff_;
};

}  // namespace shardwise
