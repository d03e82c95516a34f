// Runs the body of each engine call, and remembers the failure that ends an engine.
#pragma once

#include "sharding/engine/graph_capture.hpp"

namespace shardwise {

enum class CallKind : uint8_t {
  // The work changes nothing if it throws an error that is not fatal in itself.
  kRecoverable,
  // The other ranks count on the work, so that any error ends the engine.
  kBinding,
  // Binding work on the caller's stream, after the engine's work so far and before any later.
  kBetweenPasses
};

class CallGuard {
 public:
  CallGuard(EngineContext& context, CallOrder& order, GraphCapture& graphs)
      : ctx_(context), order_(order), graphs_(graphs) {}

  // The order of calls, with which each call begins. Throws if the engine has failed.
  CallOrder& order() const {
    if (failure_) throw Error(*failure_);
    return order_;
  }
  void run(CallKind kind, Stream stream, const std::function<void()>& work);

 private:
  void run_binding(CallKind kind, Stream stream, const std::function<void()>& work) const;

  EngineContext& ctx_;
  CallOrder& order_;
  GraphCapture& graphs_;
  std::optional<Error> failure_;
};

}  // namespace shardwise
