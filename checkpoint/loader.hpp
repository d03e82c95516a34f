#pragma once

#include "checkpoint/archive.hpp"
#include "sharding/engine.hpp"

namespace shardwise::checkpoint {

// As sw_load_options.
struct LoadRequest {
  Path path;
  bool strict = true;
  bool weights_only = false;
  bool verify_first = true;
  bool dry_run = false;
  std::set<std::string> skipped = {};
};

struct Loaded {
  // What did not fit.
  std::string differences;
  int64_t time;
  // The manifest's, if the engine now goes on with that training.
  std::vector<uint64_t> rotation;
};

// Each rank reads its own shards, and nothing changes until all have found theirs. Collective; an
// error of `read` on any rank is one on all.
Loaded load(Engine& engine, const std::function<LoadRequest()>& read, Stream stream);

}  // namespace shardwise::checkpoint
