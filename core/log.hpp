// Lines on stderr, as far as SHARDWISE_LOG asks for them.
#pragma once

#include <string_view>

namespace shardwise {

enum class LogLevel { kOff, kError, kInfo };

// Throws if SHARDWISE_LOG is malformed.
LogLevel log_level();

void log(LogLevel level, std::string_view message) noexcept;

}  // namespace shardwise
