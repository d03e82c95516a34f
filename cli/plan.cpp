#include "plan.hpp"

#include <array>
#include <iomanip>
#include <sstream>

#include "shardwise/shardwise.hpp"

namespace shardwise::cli {
namespace {

constexpr int kNameWidth = 17;
constexpr int kCellWidth = 12;

std::string in_units(double bytes) {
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

std::string plan_row(const char* preset, const std::vector<sw_param>& params,
                     const PlanSettings& settings) {
  sw_engine_options options = SW_ENGINE_OPTIONS_INIT;
  sw::check(sw_preset_apply(preset, &options));
  options.shard_ranks = options.stage > 0 ? settings.shard_ranks : 0;
  options.groups = &settings.optimizer;
  options.group_count = 1;
  sw_memory_report m = SW_MEMORY_REPORT_INIT;
  uint64_t sent = 0;
  sw::check(sw_plan(params.data(), params.size(), sizeof(sw_param), &options, settings.device,
                    settings.ranks, &m, &sent));
  std::vector<std::string> cells;
  for (const uint64_t bytes :
       {m.weights, m.gradients, m.optimizer, m.buffers,
        m.weights + m.gradients + m.optimizer + m.buffers, m.offloaded, sent}) {
    cells.push_back(in_units(static_cast<double>(bytes)));
  }
  return row(preset, cells);
}

}  // namespace

std::string describe_plans(const std::vector<Tensor>& model, const PlanSettings& settings) {
  std::vector<sw_param> params;
  uint64_t elements = 0;
  size_t units = 0;
  for (const Tensor& t : model) {
    const sw_dtype dtype = t.role == SW_TRAINED ? settings.dtype.value_or(t.dtype) : t.dtype;
    params.push_back({t.name.c_str(), dtype, static_cast<int32_t>(t.shape.size()), t.shape.data(),
                      nullptr, 0, t.unit, nullptr, t.role, 0});
    uint64_t count = 1;
    for (const int64_t extent : t.shape) count *= extent;
    elements += count;
    units = std::max(units, t.unit + 1);
  }

  std::ostringstream text;
  text << elements << " parameters in " << params.size() << " tensors and " << units
       << " units. For each of " << settings.ranks << " ranks, without activations:\n\n"
       << row("",
              {"weights", "gradients", "optimizer", "buffers", "total", "offloaded", "sent/step"});
  for (size_t i = 0; sw_preset_name(i) != nullptr; ++i)
    text << plan_row(sw_preset_name(i), params, settings);
  text << '\n';
  for (size_t i = 0; sw_preset_name(i) != nullptr; ++i) {
    text << std::left << std::setw(kNameWidth + 1) << sw_preset_name(i) << sw_preset_description(i)
         << '\n';
  }
  return text.str();
}

}  // namespace shardwise::cli
