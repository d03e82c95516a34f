#include "sharding/engine.hpp"

namespace shardwise {

Engine::Engine(Communicator& comm, Config config, Stream stream)
    : config_(std::move(config)),
      layout_(config_, comm.size()),
      mesh_(comm, config_.shard_count(comm.size())),
      weights_(config_, layout_, mesh_),
      reducer_(config_, layout_, mesh_),
      tally_(config_, mesh_),
      updater_(config_, layout_, mesh_, weights_, reducer_),
      handoff_(mesh_.device().make_event()) {
  // Nothing is queued until all is allocated, so a failure above frees no memory that is in use.
  try {
    between_passes(Phase::kEmpty, stream, [&] {
      weights_.initialize(config_, stream);
      updater_.take_masters(stream);
    });
    wait();
  } catch (const Error&) {
    settle();
    throw;
  }
}

Engine::~Engine() { settle(); }

// The reducer's stream follows all the engine's work, on whatever stream, so it is the one to wait
// for.
void Engine::wait() {
  advance(phase_, {}, [&] { drain(); });
}

void Engine::drain() {
  handoff_->record(reducer_.stream());
  mesh_.wait(*handoff_);
}

void Engine::settle() noexcept {
  try {
    drain();
  } catch (const std::exception&) {
    // Failed work is over too.
  }
}

template <class Work>
void Engine::advance(Phase next, Stream stream, const Work& work) {
  if (failure_) throw Error(*failure_);
  mesh_.device().check(stream);
  try {
    mesh_.check();
    work();
  } catch (const Error& error) {
    if (error.is_fatal()) failure_ = error;
    throw;
  }
  phase_ = next;
}

// Runs `work` on the caller's stream, after the reductions so far and before any later ones.
template <class Work>
void Engine::between_passes(Phase next, Stream stream, const Work& work) {
  advance(next, stream, [&] {
    order(*handoff_, reducer_.stream(), stream);
    try {
      work();
    } catch (const Error&) {
      order(*handoff_, stream, reducer_.stream());  // Part of it may be queued.
      throw;
    }
    order(*handoff_, stream, reducer_.stream());
  });
}

const void* Engine::weights(size_t param) const {
  check_param(param);
  return weights_.of_param(param).data;
}

Reducer::Destination Engine::grad_buffer(size_t param, bool zero, Stream stream) {
  expect_gradient("sw_engine_grad_buffer", param);
  Reducer::Destination to{};
  advance(Phase::kBackward, stream, [&] {
    to = reducer_.destination(param, stream);
    if (zero && !to.add) mesh_.device().zero(to.buffer.data, to.buffer.bytes(), stream);
  });
  return to;
}

void Engine::add_grad(size_t param, const void* grad, Dtype dtype, Stream stream) {
  expect_gradient("sw_engine_add_grad", param);
  require(is_trainable(dtype), "a gradient must be f32, bf16 or f16, but is ", name_of(dtype));
  const ConstBuffer from{grad, layout_.placement(param).count, dtype};
  mesh_.device().check(from, "grad");
  advance(Phase::kBackward, stream, [&] {
    const Reducer::Destination to = reducer_.destination(param, stream);
    mesh_.kernels().convert(from, to.buffer, {1, to.add}, stream);
  });
}

void Engine::grad_ready(size_t param, Stream stream) {
  expect_gradient("sw_engine_grad_ready", param);
  advance(Phase::kBackward, stream, [&] { reducer_.mark_ready(param, stream); });
}

void Engine::backward_end(Stream stream) {
  expect("sw_engine_backward_end", {Phase::kEmpty, Phase::kBackward, Phase::kReduced});
  advance(Phase::kReduced, stream, [&] { reducer_.end_pass(stream); });
}

void Engine::set_optimizer(size_t group, const Optimizer& optimizer) {
  updater_.set_optimizer(group, optimizer);
}

void Engine::step(const Clipping& clipping, Stream stream) {
  expect("sw_engine_step", {Phase::kReduced});
  clipping.validate();
  between_passes(Phase::kEmpty, stream, [&] {
    tally_.take(reducer_, stream);
    apply(clipping, stream);
  });
  has_verdict_ = true;
}

void Engine::norm(double* norm, Stream stream) {
  expect("sw_engine_norm", {Phase::kReduced});
  if (norm != nullptr) mesh_.device().check({norm, 1, Dtype::kF64}, "norm");
  between_passes(Phase::kMeasured, stream, [&] {
    tally_.take(reducer_, stream);
    const Verdict* verdict = tally_.judge({}, stream);
    if (norm != nullptr) mesh_.device().copy(norm, &verdict->norm, sizeof *norm, stream);
  });
  has_verdict_ = true;
}

void Engine::update(const Clipping& clipping, Stream stream) {
  expect("sw_engine_update", {Phase::kMeasured});
  clipping.validate();
  between_passes(Phase::kEmpty, stream, [&] { apply(clipping, stream); });
}

void Engine::apply(const Clipping& clipping, Stream stream) {
  mesh_.all().agree(cat("an update with max_norm ", clipping.max_norm, ", max_value ",
                        clipping.max_value, ", ", updater_.describe_groups()),
                    stream);
  updater_.update(tally_.judge(clipping, stream), tally_.uses(), stream);
  reducer_.forget();
}

void Engine::skip() {
  expect("sw_engine_skip", {Phase::kReduced, Phase::kMeasured});
  advance(Phase::kEmpty, {}, [&] {
    mesh_.all().agree("sw_engine_skip", reducer_.stream());
    reducer_.forget();
  });
}

Verdict Engine::verdict() const {
  if (!has_verdict_) fail(Status::kOrder, "there is no report before the first sw_engine_step");
  Verdict verdict{};
  mesh_.device().copy_now(&verdict, tally_.verdict(), sizeof verdict);
  return verdict;
}

void Engine::expect(const char* call, std::initializer_list<Phase> allowed) const {
  if (failure_) throw Error(*failure_);
  if (std::find(allowed.begin(), allowed.end(), phase_) != allowed.end()) return;
  constexpr std::array kExpected = {
      "there are no gradients yet: make a backward pass and call sw_engine_backward_end first",
      "a backward pass is under way: call sw_engine_backward_end first",
      "the norm is not known yet: call sw_engine_norm first, or sw_engine_step for both",
      "the norm has been taken: call sw_engine_update or sw_engine_skip first"};
  fail(Status::kOrder, call, " is out of order, because ",
       kExpected.at(static_cast<size_t>(phase_)));
}

void Engine::expect_gradient(const char* call, size_t param) const {
  check_param(param);
  expect(call, {Phase::kEmpty, Phase::kBackward, Phase::kReduced});
  if (!reducer_.is_ready(param)) return;
  fail(Status::kOrder, call, " is out of order, because ", config_.params[param].title(),
       " was declared ready in this pass: call sw_engine_backward_end first");
}

void Engine::check_param(size_t param) const {
  require(param < config_.params.size(), "there is no parameter ", param, ": the engine has ",
          config_.params.size());
}

}  // namespace shardwise
