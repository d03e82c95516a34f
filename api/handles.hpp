// The C API's opaque types that more than one area uses.
#pragma once

#include "checkpoint/saver.hpp"
#include "sharding/engine/engine.hpp"
#include "shardwise/shardwise.h"

struct sw_comm : shardwise::Communicator {
  using Communicator::Communicator;
};

struct sw_engine : shardwise::Engine {
  using Engine::Engine;

  shardwise::checkpoint::Saver saver;
  shardwise::Origin origin;
};
