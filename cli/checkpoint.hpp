// The command `shardwise checkpoint`, which inspects, verifies and consolidates checkpoints.
#pragma once

#include <CLI/CLI.hpp>

#include "shardwise/shardwise.h"

namespace shardwise::cli {

// Adds the command and its subcommands to `app`, and runs the one that is chosen.
class CheckpointCommand {
 public:
  explicit CheckpointCommand(CLI::App& app);

  bool is_chosen() const { return command_->parsed(); }
  int run();

 private:
  CLI::App* add(const char* name, const char* help);

  CLI::App* command_;
  std::string path_;
  std::string out_;
  bool as_json_ = false;
  double max_file_bytes_ = 0;
  sw_consolidate_options options_ = SW_CONSOLIDATE_OPTIONS_INIT;
};

}  // namespace shardwise::cli
