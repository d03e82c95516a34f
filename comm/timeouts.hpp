// Where the deadline of a wait for other ranks comes from.
#pragma once

#include <cstdlib>
#include <string>

namespace shardwise {

constexpr double kDefaultTimeout = 600;

// The setting that a user must raise to lengthen a timeout of so many seconds.
inline std::string name_timeout(double seconds) {
  constexpr const char* kGiven = "the timeout that the communicator or process group was made with";
  const char* variable = std::getenv("SHARDWISE_TIMEOUT");
  if (variable != nullptr && std::strtod(variable, nullptr) == seconds) return "SHARDWISE_TIMEOUT";
  if (variable != nullptr || seconds != kDefaultTimeout) return kGiven;
  return std::string(kGiven) + ", or if it has none set SHARDWISE_TIMEOUT";
}

}  // namespace shardwise
