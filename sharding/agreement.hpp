// Checks that all ranks create the same engine.
#pragma once

#include "comm/communicator.hpp"
#include "sharding/config.hpp"

namespace shardwise {

// Collective. Calls `read` and returns its result, completed, if it is valid and the same on every
// rank. Otherwise all ranks get the same error, and the communicator stays usable.
Config agree_on_config(Communicator& comm, const std::function<Config()>& read);

// The first pair of lines that differ. Lines end in NUL, which no name contains, and an empty one
// ends the text.
std::optional<std::pair<std::string, std::string>> first_difference(std::string_view a,
                                                                    std::string_view b);

}  // namespace shardwise
