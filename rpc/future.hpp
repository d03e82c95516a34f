// The caller's handle on one remote call.
#pragma once

#include <condition_variable>
#include <mutex>
#include <optional>

#include "core/deadline.hpp"
#include "core/error.hpp"

namespace shardwise::rpc {

// The outcome of one call. It is resolved once: by the reply, the callee's loss or the deadline.
class Future {
 public:
  struct Outcome {
    std::optional<Error> error;
    // The reply, or a failed handler's whole message.
    std::string bytes = {};
  };

  // `call` names the function and its worker.
  Future(std::string call, double timeout)
      : call_(std::move(call)), timeout_(timeout), deadline_(timeout) {}

  // Sets the outcome, unless there is one. For an error, `problem` can follow the call's name.
  void resolve(Status status, std::string_view problem, std::string bytes = {}) {
    const std::lock_guard lock(mutex_);
    if (check_resolved()) return;
    std::optional<Error> error;
    if (status != Status{}) error = Error(status, cat(call_, " ", problem));
    outcome_ = {.error = std::move(error), .bytes = std::move(bytes)};
    resolved_.notify_all();
  }

  // Returns the outcome, or nothing if there is none within `seconds`. It can be taken once.
  std::optional<Outcome> take(double seconds) {
    std::unique_lock lock(mutex_);
    if (seconds > 0 && !check_resolved()) {
      resolved_.wait_until(lock, std::min(Deadline(seconds).end(), deadline_.end()),
                           [this] { return outcome_.has_value(); });
    }
    if (!check_resolved()) return std::nullopt;
    return std::exchange(
        *outcome_, {Error(Status::kOrder, cat("the outcome of ", call_, " was taken already"))});
  }

 private:
  // Returns whether there is an outcome. If the deadline has passed, a timeout becomes the outcome.
  bool check_resolved() {
    if (!outcome_ && deadline_.passed()) {
      outcome_ = {Error(Status::kTimeout, cat(call_, " did not return within ", timeout_, " s"))};
    }
    return outcome_.has_value();
  }

  std::string call_;
  double timeout_;
  Deadline deadline_;
  std::mutex mutex_;
  std::condition_variable resolved_;
  std::optional<Outcome> outcome_;
};

}  // namespace shardwise::rpc
