// The `shardwise` command.
#include <CLI/CLI.hpp>
#include <iostream>

#include "checkpoint.hpp"
#include "launcher.hpp"
#include "plan.hpp"
#include "shardwise/shardwise.hpp"

namespace shardwise::cli {
namespace {

constexpr int kUsageError = 2;

int print_info() {
  std::cout << sw::view(sw::make<sw::Bytes>(sw_info).get());
  return 0;
}

int dispatch(int argc, char** argv) {
  CLI::App app("Sharded data-parallel training.", "shardwise");
  app.set_version_flag("--version", sw_version());
  app.require_subcommand(1);

  RunCommand run(app);
  app.add_subcommand("info", "Show the devices and transports, and why any is unavailable.");
  PlanCommand plan(app);
  CheckpointCommand checkpoint(app);

  // What follows `--` is the program's, and no parser of ours may interpret it.
  char** const end = argv + argc;
  const bool runs = argc > 1 && argv[1] == std::string_view("run");
  char** const dashes = runs ? std::find(argv, end, std::string_view("--")) : end;
  try {
    app.parse(static_cast<int>(dashes - argv), argv);
    if (run.is_chosen()) run.take_program({dashes, end});
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : kUsageError;
  }
  if (plan.is_chosen()) return plan.run();
  if (checkpoint.is_chosen()) return checkpoint.run();
  return run.is_chosen() ? run.run() : print_info();
}

}  // namespace
}  // namespace shardwise::cli

int main(int argc, char** argv) {
  try {
    return shardwise::cli::dispatch(argc, argv);
  } catch (const std::exception& error) {
    std::cerr << "shardwise: " << error.what() << '\n';
    return 1;
  }
}
