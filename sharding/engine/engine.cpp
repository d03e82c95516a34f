#include "sharding/engine/engine.hpp"

#include "core/log.hpp"

namespace shardwise {

Engine::Engine(Communicator& comm, Config config, Stream stream)
    : ctx_(comm, std::move(config), stream),
      schedule_(ctx_.config.keeps_weights()
                    ? make_bucket_schedule(ctx_, reducer_)
                    : make_unit_schedule(ctx_, order_, step_, reducer_, weights_)) {
  // Nothing is queued until all is allocated, so a failure above frees no memory that is in use.
  try {
    state_calls_.initialize(stream);
    reducer_.lend_new_memory();
  } catch (const Error&) {
    drain();
    throw;
  }
  if (ctx_.device().has_host_memory()) return;
  at_exit_.emplace([this](int status) {
    if (status == 0) drain();
  });
}

Engine::~Engine() {
  drain();
  despite_errors([this] { ctx_.transient.begin_call({}); });  // The last call's stream may be gone.
}

void Engine::wait() {
  state_calls_.wait_and_check();
  if (graphs_.has_graphs()) steps_.skips().check_now();
}

void Engine::drain() noexcept {
  despite_errors([this] {
    graphs_.wait_for_replays();
    ctx_.mesh.synchronize();
    steps_.skips().log_all();
    const std::optional<Error> unreported = writes_.find_now();
    if (unreported && ctx_.mesh.rank() == 0) log(LogLevel::kError, unreported->what());
  });
}

void Engine::announce_pass(uint64_t position) const {
  guard_.order();
  if (ctx_.layout.ranks() > 1) ctx_.mesh.all().health().passes().add(position);
}

bool Engine::has_missed_pass(uint64_t position) const {
  guard_.order();
  return ctx_.layout.ranks() > 1 && ctx_.mesh.all().health().has_missed_pass(position);
}

MemoryUse Engine::memory() const {
  const size_t transport = transport_bytes(ctx_.layout, device(), ctx_.mesh.all().is_p2p());
  return memory_use(ctx_.config, ctx_.layout, ctx_.state.table(),
                    {.gradients = reducer_.whole_gradient_bytes(),
                     .gathered = schedule_->gathered_bytes() + state_calls_.gathered_bytes(),
                     .transport = transport + ctx_.mesh.bytes_for_machines(),
                     .idle = reducer_.idle_bytes(),
                     .carries = reducer_.shards().carry_bytes()});
}

const Profiler& Engine::profile() {
  steps_.wait();
  guard_.run(CallKind::kRecoverable, {}, [&] { ctx_.profiler.collect(); });
  return ctx_.profiler;
}

}  // namespace shardwise
