#pragma once

#include "core/device.hpp"

namespace shardwise::cuda {

// Sends values to the current GPU as kernel arguments. Unlike a copy from pageable memory this
// never waits, and unlike one from pinned memory it leaves no buffer to guard.
void upload(void* to, std::span<const std::byte> values, Stream stream);

}  // namespace shardwise::cuda
