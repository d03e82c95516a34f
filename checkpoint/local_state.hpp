// One rank's state as a checkpoint in host memory: sw_engine_export and sw_engine_import.
// Serializer writes it and `load` reads it, as they do a folder.
//
// The block of memory has lines of text, each ended by a NUL, and then the rank's shard:
//
//     a few lines that name the library's version and the shard
//     the manifest, padded with spaces to a size that does not change in training
//     an empty line
//     the shard, as a safetensors file
#pragma once

#include "sharding/engine/state_calls.hpp"

namespace shardwise::checkpoint {

size_t local_state_bytes(StateCalls& engine);
// Copies this rank's state to exactly `local_state_bytes` of host memory. Not collective.
void export_local_state(StateCalls& engine, std::span<std::byte> to, Stream stream);
// Loads what the ranks have exported. Collective, and fails on all ranks.
void import_local_state(StateCalls& engine, std::span<const std::byte> from, Stream stream);

}  // namespace shardwise::checkpoint
