// The command `shardwise run`, which starts a program once for each rank on this machine.
#pragma once

#include <CLI/CLI.hpp>
#include <span>

#include "shardwise/shardwise.h"

namespace shardwise::cli {

class RunCommand {
 public:
  explicit RunCommand(CLI::App& app);

  bool is_chosen() const { return static_cast<bool>(*command_); }
  // `rest` starts at the `--`, if there was one. Throws a CLI::ParseError if there is no program.
  void take_program(std::span<char*> rest);
  // Returns 0, or the exit status of the first rank to fail.
  int run();

 private:
  CLI::App* command_;
  int ranks_ = 0;
  sw_spawn_options options_ = SW_SPAWN_OPTIONS_INIT;
  std::string master_;
  bool leaves_unbound_ = false;
  bool tags_ = false;
  std::vector<std::string> program_;
};

}  // namespace shardwise::cli
