// The `shardwise` command.
#include <CLI/CLI.hpp>
#include <iostream>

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

class PlanCommand {
 public:
  explicit PlanCommand(CLI::App& app)
      : command_(app.add_subcommand("plan", "Show a rank's memory and traffic at each stage.")) {
    command_->add_option("-n,--ranks", settings_.ranks, "How many ranks")->required();
    CLI::Option* files = command_->add_option("files", files_, "The model's safetensors files");
    command_->add_option("--params", count_, "Or its size, such as 124M or 7e9")->excludes(files);
    command_->add_option("--units", units_, "How many equal units that size is in")
        ->check(CLI::Range(1, 1 << 20))
        ->excludes(files)
        ->capture_default_str();
    command_->add_option("--shard-ranks", settings_.shard_ranks, "Shard in groups of this size");
    add_choice("--dtype", "Of the weights; by default the files' own, or bf16", settings_.dtype,
               {{"fp32", SW_F32}, {"bf16", SW_BF16}, {"fp16", SW_F16}});
    sw_optimizer momentum = SW_SGD_INIT;
    momentum.momentum = 0.9;
    add_choice("--optimizer", "By default adamw", settings_.optimizer,
               {{"adamw", SW_ADAMW_INIT},
                {"adam", SW_ADAM_INIT},
                {"momentum", momentum},
                {"sgd", SW_SGD_INIT}});
    add_choice("--device", "By default cuda", settings_.device,
               {{"cuda", SW_DEVICE_CUDA}, {"host", SW_DEVICE_HOST}});
    command_->callback([this] {
      if (files_.empty() && count_.empty()) throw CLI::RequiredError("--params or a file");
    });
  }

  bool is_chosen() const { return command_->parsed(); }
  int run() const {
    std::cout << describe_plans(
        files_.empty() ? even_model(count_, units_) : read_safetensors(files_), settings_);
    return 0;
  }

 private:
  template <class T>
  void add_choice(const char* name, const char* help, T& value,
                  const std::map<std::string, T>& choices) {
    std::vector<std::string> names;
    names.reserve(choices.size());
    for (const auto& choice : choices) names.push_back(choice.first);
    const auto choose = [&value, choices](const std::string& chosen) {
      value = choices.at(chosen);
    };
    command_->add_option_function<std::string>(name, choose, help)->check(CLI::IsMember(names));
  }

  CLI::App* command_;
  PlanSettings settings_;
  std::vector<std::string> files_;
  std::string count_;
  size_t units_ = 32;
};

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
