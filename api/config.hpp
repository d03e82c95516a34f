// Converts the C API's parameters and engine options to a Config.
#pragma once

#include "api/boundary.hpp"
#include "sharding/config.hpp"

namespace shardwise {

Param to_param(const sw_param& param);
// Returns the Config as the program gave it. The caller must still call Config::complete.
Config to_config(const sw_param* params, size_t count, size_t stride,
                 const sw_engine_options& options, DeviceKind device);

}  // namespace shardwise
