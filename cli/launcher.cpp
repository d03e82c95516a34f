// Parses the options of `shardwise run`, and runs the program through sw_spawn.
#include "launcher.hpp"

#include <unistd.h>

#include <csignal>
#include <cstring>
#include <iostream>
#include <optional>

#include "binding.hpp"
#include "core/timeouts.hpp"
#include "shardwise/shardwise.hpp"
#include "tagger.hpp"

namespace shardwise::cli {
namespace {

// The status with which a shell reports a command that it cannot run.
constexpr int kCannotRun = 127;

volatile std::sig_atomic_t caught = 0;

// Makes this process outlive the signals that sw_spawn passes on.
void survive_signals() {
  for (const int signal : {SIGINT, SIGTERM, SIGHUP}) {
    const auto before = std::signal(signal, [](int number) { caught = number; });
    if (before == SIG_IGN && signal == SIGHUP) std::signal(signal, SIG_IGN);  // Under nohup.
  }
  for (const int signal : {SIGUSR1, SIGUSR2}) std::signal(signal, [](int) {});
}

// Ends the process by the signal that it caught, even if it blocks on output that nobody reads.
void raise_later() {
  sleep_seconds(timeouts::kInterruptedExit);
  raise(caught);
}

void restore_signals() {
  for (const int signal : {SIGINT, SIGTERM, SIGHUP}) {
    if (std::signal(signal, SIG_DFL) == SIG_IGN) std::signal(signal, SIG_IGN);
  }
}

}  // namespace

RunCommand::RunCommand(CLI::App& app)
    : command_(app.add_subcommand("run", "Start the ranks of a job on this machine.")) {
  CLI::App& c = *command_;
  c.add_option("-n,--workers", ranks_, "How many ranks on this machine")
      ->required()
      ->check(CLI::Range(1, 512));
  CLI::Option* master = c.add_option("--master", master_, "HOST:PORT of machine 0");
  CLI::Option* machines =
      c.add_option("--machines", options_.machines, "How many machines run this command");
  CLI::Option* machine =
      c.add_option("--machine", options_.machine, "Which of them this is, from 0");
  machines->needs(master)->needs(machine);
  machine->needs(machines);
  CLI::Option* restarts = c.add_option("--max-restarts", options_.max_restarts,
                                       "How often to start the ranks again after a failure")
                              ->check(CLI::NonNegativeNumber);
  c.add_option("--min-machines", options_.min_machines,
               "Go on without lost machines while this many are left")
      ->check(CLI::PositiveNumber)
      ->needs(restarts);
  c.add_flag("--no-bind", leaves_unbound_, "Let every rank use every core");
  c.add_flag("--tag", tags_, "Start each line of output with its rank");
  c.add_option("--grace", options_.grace, "Seconds between asking ranks to stop and killing them")
      ->capture_default_str();
  c.prefix_command()->footer("The program and its arguments follow: run -n N -- PROGRAM ARGS...");
}

void RunCommand::take_program(std::span<char*> rest) {
  program_ = command_->remaining();
  if (program_.empty() && !rest.empty()) rest = rest.subspan(1);
  program_.insert(program_.end(), rest.begin(), rest.end());
  if (program_.empty()) throw CLI::RequiredError("A program to run");
  if (program_[0].starts_with('-')) throw CLI::ExtrasError({program_[0]});
}

int RunCommand::run() {
  std::vector<char*> arguments(program_.size() + 1);
  for (size_t i = 0; i < program_.size(); ++i) arguments[i] = program_[i].data();
  if (!master_.empty()) options_.master = master_.c_str();
  const Binding binding(ranks_);
  std::optional<Tagger> tagger;
  if (tags_) tagger.emplace(ranks_);
  survive_signals();

  int status = 0;
  const auto run_rank = [&](int local_rank, sw_bytes* message) {
    restore_signals();
    if (!leaves_unbound_) binding.apply(local_rank);
    if (tagger) tagger->capture(local_rank, std::getenv("RANK"));
    execvp(arguments[0], arguments.data());
    sw::append(message, "cannot run " + program_[0] + ": " + std::strerror(errno));
    return kCannotRun;
  };
  const sw_status outcome = sw::spawn(run_rank, ranks_, &options_, nullptr, &status);
  restore_signals();
  if (caught != 0) std::thread(raise_later).detach();
  tagger.reset();
  if (outcome != SW_OK) std::cerr << std::string("shardwise: ") + sw_last_error() + "\n";
  if (caught != 0) raise(caught);  // A script stops only if its command dies of the signal.
  return outcome == SW_ERROR_ARGUMENT ? 2 : status;
}

}  // namespace shardwise::cli
