// Copies a few host values to a GPU, for Device::upload.
#pragma once

#include "core/device.hpp"

namespace shardwise::cuda {

// Sends values to the current GPU as kernel arguments. A copy from pageable memory could block the
// host, and one from pinned memory would need its source kept until it has run.
void upload(void* to, std::span<const std::byte> values, Stream stream);

}  // namespace shardwise::cuda
