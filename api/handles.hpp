// The C API's opaque types that more than one area uses.
#pragma once

#include "comm/communicator.hpp"
#include "shardwise/shardwise.h"

struct sw_comm : shardwise::Communicator {
  using Communicator::Communicator;
};
