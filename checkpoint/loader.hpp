#pragma once

#include "checkpoint/archive.hpp"
#include "sharding/engine.hpp"

namespace shardwise::checkpoint {

// As sw_load_options.
struct LoadRequest {
  Path path;
  bool strict = true;
  bool weights_only = false;
  bool verify_first = false;
};

// Each rank reads its own shards, and nothing changes until all have found theirs. Returns what did
// not fit. Collective; an error of `read` on any rank is one on all.
std::string load(Engine& engine, const std::function<LoadRequest()>& read, Stream stream);

}  // namespace shardwise::checkpoint
