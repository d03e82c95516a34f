// The C API's opaque types that more than one area uses.
#pragma once

#include "checkpoint/saver.hpp"
#include "comm/call_group.hpp"
#include "sharding/engine/engine.hpp"
#include "shardwise/shardwise.h"

struct sw_comm : shardwise::Communicator {
  using Communicator::Communicator;

  shardwise::CallGroup group{*this};
  // The scales of the sums from sw_op_create_scaled_sum, by their sw_op.
  std::map<int32_t, double> scales;
};

struct sw_engine : shardwise::Engine {
  using Engine::Engine;

  shardwise::checkpoint::Saver saver;
  shardwise::Origin origin;
};
