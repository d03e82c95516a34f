#pragma once

#include "api/boundary.hpp"
#include "sharding/config.hpp"

namespace shardwise {

// Not yet complete.
Config to_config(const sw_param* params, size_t count, size_t stride,
                 const sw_engine_options& options, DeviceKind device);

// A name of the caller's.
std::string to_name(const char* name, const char* what);

}  // namespace shardwise
