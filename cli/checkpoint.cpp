#include "checkpoint.hpp"

#include <unistd.h>

#include <csignal>

#include "choice.hpp"
#include "shardwise/shardwise.hpp"

namespace shardwise::cli {
namespace {

volatile std::sig_atomic_t is_interrupted = 0;

// Shows progress on stderr by redrawing one line. It shows nothing unless that is a terminal.
class ProgressBar {
 public:
  ~ProgressBar() {
    if (shown_ >= 0) std::cerr << '\n';
  }

  static int update(void* bar, uint64_t done, uint64_t total) {
    static_cast<ProgressBar*>(bar)->show(done, total);
    return is_interrupted;
  }

 private:
  void show(uint64_t done, uint64_t total) {
    constexpr int kWidth = 40;
    if (!is_terminal_ || total == 0) return;
    const auto percent =
        static_cast<int>(100 * (static_cast<double>(done) / static_cast<double>(total)));
    if (percent == shown_) return;
    shown_ = percent;
    const int filled = kWidth * percent / 100;
    std::cerr << "\r[" + std::string(filled, '#') + std::string(kWidth - filled, ' ') + "] " +
                     std::to_string(percent) + "% of " +
                     std::to_string((total + (1 << 20) - 1) >> 20) + " MiB";
  }

  bool is_terminal_ = isatty(STDERR_FILENO) != 0;
  int shown_ = -1;
};

}  // namespace

CheckpointCommand::CheckpointCommand(CLI::App& app)
    : command_(app.add_subcommand("checkpoint",
                                  "Look into a checkpoint, or make whole tensors of it.")) {
  command_->require_subcommand(1);
  add("inspect", "List what it holds.")->add_flag("--json", as_json_, "As JSON");
  add("verify", "Read all of it, and report any damage.");

  CLI::App* consolidate = add("consolidate", "Write its weights as ordinary safetensors.");
  consolidate->add_option("OUT", out_, "The file, or with --max-file-size the folder")->required();
  add_choice(*consolidate, "--dtype",
             "Cast the weights; `own` is the model's type. By default, fp32 masters",
             options_.dtype,
             {{"fp32", SW_F32}, {"bf16", SW_BF16}, {"fp16", SW_F16}, {"own", SW_OWN_DTYPE}});
  consolidate->add_flag_callback(
      "--optimizer", [this] { options_.with_optimizer = 1; }, "Add the optimizer's state");
  const std::map<std::string, double> units = {{"B", 1},        {"KB", 1e3},     {"MB", 1e6},
                                               {"GB", 1e9},     {"TB", 1e12},    {"KiB", 0x1p10},
                                               {"MiB", 0x1p20}, {"GiB", 0x1p30}, {"TiB", 0x1p40}};
  consolidate
      ->add_option("--max-file-size", max_file_bytes_,
                   "Such as 5GB, for Hugging Face's form in several files")
      ->transform(CLI::AsNumberWithUnit(units))
      ->check(CLI::Range(1.0, 1e18));
}

CLI::App* CheckpointCommand::add(const char* name, const char* help) {
  CLI::App* action = command_->add_subcommand(name, help);
  action->add_option("DIR", path_, "The checkpoint, or ordinary safetensors weights")->required();
  return action;
}

int CheckpointCommand::run() {
  const sw::Checkpoint checkpoint = sw::open_checkpoint(path_.c_str());
  std::string outcome;
  if (command_->got_subcommand("inspect")) {
    const char* text = nullptr;
    sw::check(sw_checkpoint_describe(checkpoint.get(), as_json_ ? 1 : 0, &text));
    outcome = text;
  } else if (ProgressBar bar; command_->got_subcommand("verify")) {
    sw::check(sw_checkpoint_verify(checkpoint.get(), ProgressBar::update, &bar));
    outcome = path_ + (sw_checkpoint_ranks(checkpoint.get()) > 0
                           ? " is whole.\n"
                           : " is well formed. Ordinary weights have no checksums to verify.\n");
  } else {
    options_.max_file_bytes = static_cast<uint64_t>(max_file_bytes_);
    // A signal stops the work through the progress callback, so that unfinished files are removed.
    for (const int signal : {SIGINT, SIGTERM}) std::signal(signal, [](int) { is_interrupted = 1; });
    options_.progress = ProgressBar::update;
    options_.progress_context = &bar;
    sw::check(sw_checkpoint_consolidate(checkpoint.get(), out_.c_str(), &options_));
    outcome = "Wrote " + out_ + "\n";
  }
  std::cout << outcome;
  return 0;
}

}  // namespace shardwise::cli
