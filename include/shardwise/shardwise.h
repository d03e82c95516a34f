/**
 * @file
 * Includes the whole C API of Shardwise.
 *
 * The conventions that all calls follow are described in core.h.
 */
#ifndef SHARDWISE_SHARDWISE_H_
#define SHARDWISE_SHARDWISE_H_

#include "shardwise/checkpoint.h"
#include "shardwise/comm.h"
#include "shardwise/core.h"
#include "shardwise/engine.h"
#include "shardwise/insight.h"
#include "shardwise/kernels.h"
#include "shardwise/rpc.h"
#include "shardwise/sampler.h"
#include "shardwise/snapshot.h"
#include "shardwise/spawn.h"
#include "shardwise/state.h"

#endif /* SHARDWISE_SHARDWISE_H_ */
