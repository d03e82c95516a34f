// Environment variables. An empty one counts as unset, and a malformed one is an error.
#pragma once

#include <optional>
#include <string>

namespace shardwise {

std::optional<std::string> env_text(const char* name);
std::optional<int> env_integer(const char* name, int least, int most);
std::optional<double> env_seconds(const char* name);

}  // namespace shardwise
