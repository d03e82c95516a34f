#include "sharding/engine.hpp"

namespace shardwise {

Engine::Engine(Communicator& comm, Config config, Stream stream)
    : config_(std::move(config)),
      layout_(config_, comm.size()),
      mesh_(comm, layout_.shard_count()),
      profiler_(mesh_),
      passing_(mesh_, config_.allocator.get(), stream),
      context_{config_, layout_, mesh_, profiler_, passing_},
      weights_(context_),
      gatherer_(context_, weights_),
      sums_(context_),
      reducer_(context_, sums_),
      grad_norm_(context_),
      skips_(context_, grad_norm_.skip_count()),
      state_(context_, weights_),
      updater_(context_, sums_, weights_, state_),
      tensors_(context_, weights_, state_, updater_),
      changed_(mesh_.device().make_event()),
      order_(config_) {
  // Nothing is queued until all is allocated, so a failure above frees no memory that is in use.
  try {
    between_passes(stream, [&] { tensors_.initialize(stream); });
    wait();
  } catch (const Error&) {
    settle();
    throw;
  }
  if (mesh_.device().has_host_memory()) return;
  at_exit_.emplace([this](int status) {
    if (status == 0) settle();
  });
}

Engine::~Engine() {
  settle();
  despite_errors([this] { passing_.begin_call({}); });  // The last call's stream may be gone.
}

void Engine::wait() {
  attempt({}, [&] { mesh_.finish(mesh_.stream()); });
  skips_.log_all();
}

void Engine::check_replays() {
  if (graphs_) skips_.check_now();
}

void Engine::settle() noexcept {
  try {
    if (graphs_) graphs_->edge->hold(mesh_.stream());
    mesh_.finish(mesh_.stream());
    skips_.log_all();
  } catch (const std::exception&) {
    // Failed work is over too.
  }
}

const CallOrder& Engine::order() const {
  if (failure_) throw Error(*failure_);
  return order_;
}

void Engine::attempt(Stream stream, const Work& work) {
  if (failure_) throw Error(*failure_);
  mesh_.device().check(stream);
  try {
    mesh_.check();
    passing_.begin_call(stream);
    before_call(stream);
    work();
    after_call();
  } catch (const Error& error) {
    if (error.is_fatal()) failure_ = error;
    throw;
  }
}

void Engine::fatally(const Work& work) {
  try {
    work();
  } catch (const std::exception&) {
    const Error error = as_error(std::current_exception());
    if (error.is_fatal()) throw;
    fail(Status::kSystem, "the engine failed in the middle of a call: ", error.what());
  }
}

void Engine::commit(Stream stream, const Work& work) {
  attempt(stream, [&] { fatally(work); });
}

void Engine::between_passes(Stream stream, const Work& work) {
  commit(stream, [&] {
    mesh_.lead(stream);
    std::exception_ptr failure;
    try {
      work();
    } catch (const std::exception&) {
      failure = std::current_exception();  // Part of it may be queued.
    }
    mesh_.follow(stream);
    if (failure) std::rethrow_exception(failure);
  });
}

void Engine::note_change(Stream stream) {
  ++changes_;
  weights_.finish_publishing(stream);
  changed_->record(stream);
  gatherer_.invalidate();
}

StepReport Engine::report(uint8_t* stepped) const {
  if (!has_report_) fail(Status::kOrder, "there is no report before the first sw_engine_step");
  return grad_norm_.report(stepped);
}

MemoryUse Engine::memory() const {
  MemoryUse use{.buffers = transport_bytes(layout_, device(), mesh_.all().is_p2p()) +
                           mesh_.bytes_for_machines()};
  const auto count = [&](const auto&... parts) { (parts.count_memory(use), ...); };
  count(weights_, gatherer_, sums_, reducer_, state_, updater_, tensors_);
  if (full_weights_) count(*full_weights_);
  return use;
}

const Profiler& Engine::profile() {
  wait();
  attempt({}, [&] { profiler_.settle(); });
  return profiler_;
}

}  // namespace shardwise
