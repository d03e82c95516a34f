#pragma once

#include <optional>

#include "model.hpp"

namespace shardwise::cli {

struct PlanSettings {
  int ranks = 1;
  int shard_ranks = 0;
  // For the trained tensors, in place of their own.
  std::optional<sw_dtype> dtype;
  sw_optimizer optimizer = SW_ADAMW_INIT;
  sw_device device = SW_DEVICE_CUDA;
};

// A table of a rank's memory and traffic under each preset.
std::string describe_plans(const std::vector<Tensor>& model, const PlanSettings& settings);

}  // namespace shardwise::cli
