#pragma once

#include "comm/communicator.hpp"
#include "sharding/config.hpp"

namespace shardwise {

// Collective. Calls `read` and returns its result if it is valid and the same on every rank.
// Otherwise all ranks get the same error, and the communicator stays usable.
Config agree_on_config(Communicator& comm, const std::function<Config()>& read);

}  // namespace shardwise
