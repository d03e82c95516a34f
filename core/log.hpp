// The log: lines on stderr, up to the level that SHARDWISE_LOG asks for.
#pragma once

#include <string_view>

namespace shardwise {

enum class LogLevel { kOff, kError, kInfo };

// Returns the level in SHARDWISE_LOG. Throws if that is malformed.
LogLevel log_level();

void log(LogLevel level, std::string_view message) noexcept;

}  // namespace shardwise
