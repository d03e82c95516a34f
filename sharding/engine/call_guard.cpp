#include "sharding/engine/call_guard.hpp"

namespace shardwise {

void CallGuard::run(CallKind kind, Stream stream, const std::function<void()>& work) {
  if (failure_) throw Error(*failure_);
  ctx_.device().check(stream);
  try {
    ctx_.mesh.check();
    ctx_.transient.begin_call(stream);
    graphs_.before_call(stream);
    if (kind == CallKind::kRecoverable) {
      work();
    } else {
      run_binding(kind, stream, work);
    }
    graphs_.after_call();
  } catch (const Error& error) {
    if (error.is_fatal()) failure_ = error;
    throw;
  }
}

void CallGuard::run_binding(CallKind kind, Stream stream, const std::function<void()>& work) const {
  const bool joins_streams = kind == CallKind::kBetweenPasses;
  try {
    if (joins_streams) ctx_.mesh.hold_caller(stream);
    work();
    if (joins_streams) ctx_.mesh.wait_for_caller(stream);
  } catch (const std::exception&) {
    // Part of the work may be queued, and the engine must not be freed before that is over.
    despite_errors([&] { ctx_.mesh.wait_for_caller(stream); });
    const Error error = as_error(std::current_exception());
    if (error.is_fatal()) throw;
    fail(Status::kSystem, "the engine failed in the middle of a call: ", error.what());
  }
}

}  // namespace shardwise
