// The UCX settings that Shardwise chooses: which devices carry the data, and how TCP is driven.
#pragma once

#include <map>
#include <string>

#include "comm/wire.hpp"

namespace shardwise::ucx {

// Values by the names that ucp_config_modify takes.
using Settings = std::map<std::string, std::string>;

// A setting that the user has made through a UCX_ variable is left out, so that it holds. Only the
// devices of an interface that the user has named come before such a variable.
Settings choose_settings(const UcxRequest& request);

}  // namespace shardwise::ucx
