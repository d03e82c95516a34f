// Keeps UCX's own log, which goes to standard output, out of the calls whose failure we explain.
#pragma once

#include <ucs/debug/log_def.h>

#include <array>
#include <cstdio>
#include <string>
#include <utility>

namespace shardwise::ucx {

// While this lives, it takes the warnings and errors that UCX logs on this thread.
class LogCapture {
 public:
  LogCapture() : outer_(std::exchange(current, this)) {
    [[maybe_unused]] static const bool is_installed = install();
  }
  ~LogCapture() { current = outer_; }
  LogCapture(const LogCapture&) = delete;

  // The first of them, or empty. It is usually the cause of the rest.
  const char* first() const { return first_.data(); }

 private:
  static bool install() {
    ucs_log_push_handler(handle);
    return true;
  }

  static ucs_log_func_rc_t handle(const char* /*file*/, unsigned /*line*/, const char* /*function*/,
                                  ucs_log_level_t level,
                                  const ucs_log_component_config_t* /*component*/,
                                  const char* format, va_list arguments) {
    const bool is_ours = level == UCS_LOG_LEVEL_WARN || level == UCS_LOG_LEVEL_ERROR;
    if (current == nullptr || !is_ours) return UCS_LOG_FUNC_RC_CONTINUE;
    auto& first = current->first_;
    if (first[0] == '\0') std::vsnprintf(first.data(), first.size(), format, arguments);
    return UCS_LOG_FUNC_RC_STOP;
  }

  static inline thread_local LogCapture* current = nullptr;
  LogCapture* outer_;
  std::array<char, 256> first_{};
};

}  // namespace shardwise::ucx
