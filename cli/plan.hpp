// `shardwise plan` and its options.
#pragma once

#include <CLI/CLI.hpp>
#include <optional>

#include "model.hpp"

namespace shardwise::cli {

struct PlanSettings {
  int ranks = 1;
  int shard_ranks = 0;
  // If set, the table also shows what a machine of so many ranks sends to the others.
  std::optional<int> machine_ranks;
  // If set, the type that the trained tensors get in place of their own.
  std::optional<sw_dtype> dtype;
  sw_optimizer optimizer = SW_ADAMW_INIT;
  int32_t state_bits = 32;
  sw_codec compress = SW_CODEC_NONE;
  sw_device device = SW_DEVICE_CUDA;
};

// `shardwise plan`: a table of a rank's memory and traffic under each preset.
class PlanCommand {
 public:
  explicit PlanCommand(CLI::App& app);

  bool is_chosen() const { return command_->parsed(); }
  int run() const;

 private:
  CLI::App* command_;
  PlanSettings settings_;
  std::vector<std::string> files_;
  double count_ = 0;
  size_t units_ = 32;
};

}  // namespace shardwise::cli
