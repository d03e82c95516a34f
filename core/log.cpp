// Reads SHARDWISE_LOG, and writes the log.
#include "core/log.hpp"

#include <unistd.h>

#include <cstdio>

#include "core/environment.hpp"
#include "core/error.hpp"

namespace shardwise {

LogLevel log_level() {
  const std::string level = env_text("SHARDWISE_LOG").value_or("error");
  if (level == "info") return LogLevel::kInfo;
  if (level == "error") return LogLevel::kError;
  require(level == "off", "SHARDWISE_LOG is \"", level, "\", but must be off, error or info");
  return LogLevel::kOff;
}

void log(LogLevel level, std::string_view message) noexcept {
  // A line that cannot be logged must not hide the error that it was about.
  despite_errors([&] {
    if (level > log_level()) return;
    std::fputs(cat("shardwise[", getpid(), "]: ", message, "\n").c_str(), stderr);
  });
}

}  // namespace shardwise
