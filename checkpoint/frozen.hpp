// The checksum by which a checkpoint without frozen weights recognizes them at a load.
//
// It is the sum, modulo 2^64, of a hash of each parameter's name and shape and of each of its
// blocks of 64 elements. No block is cut between two ranks, and a sum has no order, so each rank
// hashes its own shards, and any number of ranks gets the same total.
#pragma once

#include "sharding/engine/state_calls.hpp"

namespace shardwise::checkpoint {

// Returns the frozen parameters of an engine, without those that are tied to another.
std::vector<size_t> frozen_params(const EngineState& engine);

// Returns this rank's term of the checksum of some parameters of an idle engine.
uint64_t checksum_term(const EngineState& engine, const std::vector<size_t>& params);

// Returns the sum of all ranks' terms. Collective.
uint64_t add_terms(Communicator& all, uint64_t term, const char* call);

// Implements sw_checkpoint_frozen_checksum.
uint64_t frozen_checksum(StateCalls& engine, Stream stream);

}  // namespace shardwise::checkpoint
