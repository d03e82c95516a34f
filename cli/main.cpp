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
  const char* text = nullptr;
  sw::check(sw_info(&text));
  std::cout << text;
  return 0;
}

int dispatch(int argc, char** argv) {
  CLI::App app("Sharded data-parallel training.", "shardwise");
  app.set_version_flag("--version", sw_version());
  app.require_subcommand(1);

  int ranks = 0;
  std::vector<std::string> command;
  CLI::App* run = app.add_subcommand("run", "Start the ranks of a job on this machine.");
  run->add_option("-n,--ranks", ranks, "How many processes")->required()->check(CLI::Range(1, 512));
  run->prefix_command()->footer(
      "The program and its arguments follow: run -n N -- PROGRAM ARGS...");
  app.add_subcommand("info", "Show the devices and transports, and why any is unavailable.");
  PlanCommand plan(app);
  CheckpointCommand checkpoint(app);

  // What follows `--` is the program's, and no parser of ours may interpret it.
  char** const end = argv + argc;
  const bool runs = argc > 1 && argv[1] == std::string_view("run");
  char** const dashes = runs ? std::find(argv, end, std::string_view("--")) : end;
  try {
    app.parse(static_cast<int>(dashes - argv), argv);
    command = run->remaining();
    command.insert(command.end(), command.empty() && dashes != end ? dashes + 1 : dashes, end);
    if (*run && command.empty()) throw CLI::RequiredError("A program to run");
    if (*run && command[0].starts_with('-')) throw CLI::ExtrasError({command[0]});
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : kUsageError;
  }
  if (plan.is_chosen()) return plan.run();
  if (checkpoint.is_chosen()) return checkpoint.run();
  return *run ? launch(ranks, command) : print_info();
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
