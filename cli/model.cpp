#include "model.hpp"

#include <charconv>
#include <cmath>
#include <map>

#include "shardwise/shardwise.hpp"

namespace shardwise::cli {
namespace {

constexpr size_t kTensorsInUnit = 8;

int64_t parse_count(const std::string& text) {
  const std::map<std::string, double> factors = {{"", 1},    {"K", 1e3}, {"M", 1e6},
                                                 {"B", 1e9}, {"G", 1e9}, {"T", 1e12}};
  double value = 0;
  std::string suffix = std::from_chars(text.data(), text.data() + text.size(), value).ptr;
  for (char& letter : suffix)
    letter = static_cast<char>(std::toupper(static_cast<unsigned char>(letter)));
  value *= factors.contains(suffix) ? factors.at(suffix) : 0;
  if (value >= 1 && value <= 1e15) return std::llround(value);
  throw std::runtime_error("\"" + text +
                           "\" is not a number of parameters from 1 to 1e15, such as 124M or 7e9");
}

std::string unit_name(const std::string& name) {
  for (size_t start = 0, end = 0; (end = name.find('.', start)) != name.npos; start = end + 1) {
    if (end > start && name.find_first_not_of("0123456789", start) == end)
      return name.substr(0, end);
  }
  return name.substr(0, name.rfind('.'));
}

}  // namespace

std::vector<Tensor> even_model(const std::string& count, size_t units) {
  const int64_t total = parse_count(count);
  const int64_t pieces = std::min<int64_t>(total, units * kTensorsInUnit);
  std::vector<Tensor> tensors;
  for (int64_t i = 0; i < pieces; ++i) {
    tensors.push_back({std::to_string(i),
                       SW_BF16,
                       SW_TRAINED,
                       {total / pieces + (i < total % pieces ? 1 : 0)},
                       i / kTensorsInUnit});
  }
  return tensors;
}

std::vector<Tensor> read_model(const std::vector<std::string>& paths) {
  std::vector<Tensor> tensors;
  std::map<std::string, size_t> units;
  for (const std::string& path : paths) {
    const sw::Checkpoint checkpoint = sw::open_checkpoint(path.c_str());
    const sw_param* params = nullptr;
    size_t count = 0;
    size_t stride = 0;
    sw::check(sw_checkpoint_params(checkpoint.get(), &params, &count, &stride));
    for (size_t i = 0; i < count; ++i) {
      const auto& p =
          *reinterpret_cast<const sw_param*>(reinterpret_cast<const char*>(params) + i * stride);
      const size_t unit = units.emplace(unit_name(p.name), units.size()).first->second;
      tensors.push_back({p.name,
                         p.dtype,
                         p.role,
                         {p.shape, p.shape + p.ndim},
                         unit,
                         p.tied_to != nullptr ? p.tied_to : ""});
    }
  }
  return tensors;
}

}  // namespace shardwise::cli
