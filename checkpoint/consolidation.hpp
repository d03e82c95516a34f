// Joins the shards of a checkpoint into ordinary safetensors weights.
#pragma once

#include "checkpoint/archive.hpp"

namespace shardwise::checkpoint {

// How to consolidate. See sw_consolidate_options.
struct ConsolidateOptions {
  // Weights are cast to `dtype`, or to the model's own type. With neither, they stay as stored.
  std::optional<Dtype> dtype = {};
  bool casts_to_own = false;
  bool with_optimizer = false;
  uint64_t max_file_bytes = 0;
  Progress progress;
};

// Streams whole tensors into ordinary safetensors files, which appear only once all are complete.
void consolidate(Archive& archive, const Path& out, const ConsolidateOptions& options);

}  // namespace shardwise::checkpoint
