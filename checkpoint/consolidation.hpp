#pragma once

#include "checkpoint/archive.hpp"

namespace shardwise::checkpoint {

// As sw_consolidate_options.
struct Consolidation {
  // With neither, weights are as they are stored.
  std::optional<Dtype> dtype;
  bool casts_to_own = false;
  bool with_optimizer = false;
  uint64_t max_file_bytes = 0;
  Progress progress;
};

// Streams whole tensors into ordinary safetensors files, which appear only once all are complete.
void consolidate(Archive& archive, const Path& out, const Consolidation& how);

}  // namespace shardwise::checkpoint
