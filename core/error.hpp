// The one exception of the library. The C API turns it into a status and a message.
#pragma once

#include <cerrno>
#include <cstdint>
#include <stdexcept>
#include <system_error>

#include "core/text.hpp"

namespace shardwise {

// The error statuses, with the values of sw_status, which says what each means.
enum class Status : int32_t {
  kArgument = 2,
  kOrder,
  kUnavailable,
  kMemory,
  kFile,
  kWorker,
  kDiverged,
  kMismatch = 64,
  kTimeout,
  kPeer,
  kSystem
};

class Error : public std::runtime_error {
 public:
  Error(Status status, const std::string& message) : std::runtime_error(message), status_(status) {}
  Status status() const { return status_; }
  // Whether the communicator or engine that it came from is beyond use.
  bool is_fatal() const { return status_ >= Status::kMismatch; }

 private:
  Status status_;
};

// Throws an Error whose message is the parts, joined by `cat`.
template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(Status status, const Parts&... parts) {
  throw Error(status, cat(parts...));
}

// Throws kArgument unless `condition` holds.
template <class... Parts>
void require(bool condition, const Parts&... parts) {
  if (!condition) fail(Status::kArgument, parts...);
}

// Runs `check`. If that throws an Error, this puts "`subject`: " before its message.
template <class Check>
void about(const std::string& subject, const Check& check) {
  try {
    check();
  } catch (const Error& error) {
    fail(error.status(), subject, ": ", error.what());
  }
}

// Runs `work`, and ignores what it throws. It is for places that have no caller to report to, such
// as a destructor.
template <class Work>
void despite_errors(const Work& work) noexcept {
  try {
    work();
  } catch (const std::exception&) {
    return;
  }
}

// Throws "cannot `action`" for the system call that has just set errno.
[[noreturn]] inline void fail_system(std::string_view action) {
  const int code = errno;
  fail(code == ENOMEM || code == ENOSPC ? Status::kMemory : Status::kSystem, "cannot ", action,
       ": ", std::generic_category().message(code));
}

// Converts any exception to an Error.
inline Error as_error(const std::exception_ptr& exception) {
  try {
    std::rethrow_exception(exception);
  } catch (const Error& error) {
    return error;
  } catch (const std::bad_alloc&) {
    return {Status::kMemory, "out of memory"};
  } catch (const std::length_error&) {
    return {Status::kMemory, "out of memory"};
  } catch (const std::exception& error) {
    return {Status::kSystem, error.what()};
  } catch (...) {
    return {Status::kSystem, "an unknown exception was thrown"};
  }
}

}  // namespace shardwise
