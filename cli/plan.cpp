// Asks sw_plan about each preset, and prints the table.
#include "plan.hpp"

#include <array>
#include <iomanip>
#include <sstream>

#include "choice.hpp"
#include "shardwise/shardwise.hpp"

namespace shardwise::cli {
namespace {

constexpr int kNameWidth = 17;
constexpr int kCellWidth = 12;

std::string format_bytes(double bytes) {
  constexpr std::array kUnits = {"B", "KiB", "MiB", "GiB", "TiB", "PiB"};
  size_t unit = 0;
  for (; bytes >= 1024 && unit + 1 < kUnits.size(); ++unit) bytes /= 1024;
  std::ostringstream text;
  text << std::fixed << std::setprecision(unit == 0 ? 0 : 2) << bytes << ' ' << kUnits[unit];
  return text.str();
}

std::string row(const std::string& name, const std::vector<std::string>& cells) {
  std::ostringstream text;
  text << std::left << std::setw(kNameWidth) << name << std::right;
  for (const std::string& cell : cells) text << std::setw(kCellWidth) << cell;
  return text.str() + '\n';
}

sw_engine_options options_of(const char* preset, const PlanSettings& settings) {
  sw_engine_options options = SW_ENGINE_OPTIONS_INIT;
  sw::check(sw_preset_apply(preset, &options));
  options.shard_ranks = options.stage > 0 ? settings.shard_ranks : 0;
  options.groups = &settings.optimizer;
  options.group_count = 1;
  options.state_bits = settings.state_bits;
  options.compress = settings.compress;
  return options;
}

// No preset's snapshots are larger than stage 2's, which may also have the weights as they were
// sent.
std::string describe_snapshots(const std::vector<sw_param>& params, const PlanSettings& settings) {
  const sw_engine_options options = options_of("zero2", settings);
  uint64_t bytes = 0;
  sw::check(sw_plan_snapshot(params.data(), params.size(), sizeof(sw_param), &options,
                             settings.ranks, settings.machine_ranks.value_or(settings.ranks),
                             &bytes));
  const double part = static_cast<double>(bytes) / settings.ranks;
  return "Snapshots take host memory: for each rank " + format_bytes(2 * part) +
         " on one machine, and up to " + format_bytes(6 * part) + " across machines.\n";
}

std::string plan_row(const char* preset, const std::vector<sw_param>& params,
                     const PlanSettings& settings) {
  const sw_engine_options options = options_of(preset, settings);
  sw_memory_report m = SW_MEMORY_REPORT_INIT;
  uint64_t sent = 0;
  sw::check(sw_plan(params.data(), params.size(), sizeof(sw_param), &options, settings.device,
                    settings.ranks, &m, &sent));
  uint64_t on_link = 0;
  if (settings.machine_ranks) {
    sw::check(sw_plan_machines(params.data(), params.size(), sizeof(sw_param), &options,
                               settings.device, settings.ranks, *settings.machine_ranks, &m,
                               &on_link));
  }
  std::vector<std::string> cells;
  for (const uint64_t bytes :
       {m.weights, m.gradients, m.optimizer, m.buffers,
        m.weights + m.gradients + m.optimizer + m.buffers, m.idle, m.offloaded, sent}) {
    cells.push_back(format_bytes(static_cast<double>(bytes)));
  }
  if (settings.machine_ranks) cells.push_back(format_bytes(static_cast<double>(on_link)));
  return row(preset, cells);
}

std::string describe_plans(const std::vector<Tensor>& model, const PlanSettings& settings) {
  std::vector<sw_param> params;
  uint64_t elements = 0;
  size_t units = 0;
  for (const Tensor& t : model) {
    const sw_dtype dtype = t.role == SW_TRAINED ? settings.dtype.value_or(t.dtype) : t.dtype;
    params.push_back({t.name.c_str(), dtype, static_cast<int32_t>(t.shape.size()), t.shape.data(),
                      nullptr, 0, t.unit, t.tied_to.empty() ? nullptr : t.tied_to.c_str(), t.role,
                      0});
    uint64_t count = 1;
    for (const int64_t extent : t.shape) count *= extent;
    elements += t.tied_to.empty() ? count : 0;
    units = std::max(units, t.unit + 1);
  }

  std::vector<std::string> head = {"weights", "gradients", "optimizer", "buffers",
                                   "total",   "idle",      "offloaded", "sent/step"};
  if (settings.machine_ranks) head.emplace_back("link/step");
  std::ostringstream text;
  text << elements << " parameters in " << params.size() << " tensors and " << units
       << " units. For each of " << settings.ranks << " ranks, without activations:\n\n"
       << row("", head);
  for (size_t i = 0; sw_preset_name(i) != nullptr; ++i)
    text << plan_row(sw_preset_name(i), params, settings);
  text << "\ntotal is the peak, at the end of a backward pass. Activations can have its idle "
          "part.\n";
  if (settings.machine_ranks) {
    text << "link/step is what each machine of " << *settings.machine_ranks
         << " ranks sends to the others.\n";
  }
  if (settings.compress != SW_CODEC_NONE) {
    text << "sent/step is without compression, as on one machine.\n";
  }
  text << describe_snapshots(params, settings) << '\n';
  for (size_t i = 0; sw_preset_name(i) != nullptr; ++i) {
    text << std::left << std::setw(kNameWidth + 1) << sw_preset_name(i) << sw_preset_description(i)
         << '\n';
  }
  return text.str();
}

}  // namespace

PlanCommand::PlanCommand(CLI::App& app)
    : command_(app.add_subcommand("plan", "Show a rank's memory and traffic at each stage.")) {
  command_->add_option("-n,--ranks", settings_.ranks, "How many ranks")->required();
  CLI::Option* files =
      command_->add_option("files", files_, "The model's safetensors files, or a checkpoint");
  const std::map<std::string, double> factors = {
      {"K", 1e3}, {"M", 1e6}, {"B", 1e9}, {"G", 1e9}, {"T", 1e12}};
  command_->add_option("--params", count_, "Or its size, such as 124M or 7e9")
      ->transform(CLI::AsNumberWithUnit(factors))
      ->check(CLI::Range(1.0, 1e15))
      ->excludes(files);
  command_->add_option("--units", units_, "How many equal units that size is in")
      ->check(CLI::Range(1, 1 << 20))
      ->excludes(files)
      ->capture_default_str();
  command_->add_option("--shard-ranks", settings_.shard_ranks, "Shard in groups of this size");
  CLI::Option* machines =
      command_->add_option("--machine-ranks", settings_.machine_ranks,
                           "The ranks of a machine, to show the bytes between machines");
  add_choice(*command_, "--compress", "Encode what crosses between machines", settings_.compress,
             {{"int8", SW_CODEC_INT8}, {"int4", SW_CODEC_INT4}})
      ->needs(machines);
  add_choice(*command_, "--state-bits", "Of the optimizer's state; by default 32",
             settings_.state_bits, {{"8", 8}, {"32", 32}});
  add_choice(*command_, "--dtype", "Of the weights; by default the files' own, or bf16",
             settings_.dtype, {{"fp32", SW_F32}, {"bf16", SW_BF16}, {"fp16", SW_F16}});
  sw_optimizer momentum = SW_SGD_INIT;
  momentum.momentum = 0.9;
  add_choice(*command_, "--optimizer", "By default adamw", settings_.optimizer,
             {{"adamw", SW_ADAMW_INIT},
              {"adam", SW_ADAM_INIT},
              {"momentum", momentum},
              {"sgd", SW_SGD_INIT}});
  add_choice(*command_, "--device", "By default cuda", settings_.device,
             {{"cuda", SW_DEVICE_CUDA}, {"host", SW_DEVICE_HOST}});
  command_->callback([this] {
    if (files_.empty() && count_ == 0) throw CLI::RequiredError("--params or a file");
  });
}

int PlanCommand::run() const {
  std::cout << describe_plans(
      files_.empty() ? even_model(std::llround(count_), units_) : read_model(files_), settings_);
  return 0;
}

}  // namespace shardwise::cli
