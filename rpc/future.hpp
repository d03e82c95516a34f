#pragma once

#include <condition_variable>
#include <mutex>
#include <optional>
#include <utility>

#include "core/deadline.hpp"
#include "core/error.hpp"

namespace shardwise::rpc {

// The outcome of one call. It is settled once: by the reply, the callee's loss or the deadline.
class Future {
 public:
  struct Outcome {
    std::optional<Error> error;
    // The reply, or a failed handler's whole message.
    std::string bytes;
  };

  // `call` names the function and its worker.
  Future(std::string call, double timeout)
      : call_(std::move(call)), timeout_(timeout), deadline_(timeout) {}

  // `complaint` can follow the call's name.
  void settle(Status status, std::string_view complaint, std::string bytes = {}) {
    const std::lock_guard lock(mutex_);
    if (is_settled()) return;
    std::optional<Error> error;
    if (status != Status{}) error = Error(status, cat(call_, " ", complaint));
    outcome_ = {std::move(error), std::move(bytes)};
    settled_.notify_all();
  }

  // Absent if it is not settled within `seconds`. It can be taken once.
  std::optional<Outcome> take(double seconds) {
    std::unique_lock lock(mutex_);
    if (seconds > 0 && !is_settled()) {
      settled_.wait_until(lock, std::min(Deadline(seconds).end(), deadline_.end()),
                          [this] { return outcome_.has_value(); });
    }
    if (!is_settled()) return std::nullopt;
    return std::exchange(
        *outcome_,
        {Error(Status::kOrder, cat("the outcome of ", call_, " was taken already")), {}});
  }

 private:
  bool is_settled() {
    if (!outcome_ && deadline_.passed()) {
      outcome_ = {Error(Status::kTimeout, cat(call_, " did not return within ", timeout_, " s")),
                  {}};
    }
    return outcome_.has_value();
  }

  std::string call_;
  double timeout_;
  Deadline deadline_;
  std::mutex mutex_;
  std::condition_variable settled_;
  std::optional<Outcome> outcome_;
};

}  // namespace shardwise::rpc
