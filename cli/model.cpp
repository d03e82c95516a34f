// Makes up a model of a given size, or reads one's tensors from its files.
#include "model.hpp"

#include <map>

#include "shardwise/shardwise.hpp"

namespace shardwise::cli {
namespace {

constexpr size_t kTensorsInUnit = 8;

// Returns a tensor's name up to its first part that is a number, or else its module's name.
std::string unit_name(const std::string& name) {
  for (size_t start = 0, end = name.find('.'); end != name.npos; end = name.find('.', start)) {
    const bool is_number = end > start && name.find_first_not_of("0123456789", start) == end;
    if (is_number) return name.substr(0, end);
    start = end + 1;
  }
  return name.substr(0, name.rfind('.'));
}

}  // namespace

std::vector<Tensor> even_model(int64_t total, size_t units) {
  const int64_t count = std::min<int64_t>(total, units * kTensorsInUnit);
  std::vector<Tensor> tensors;
  tensors.reserve(count);
  for (int64_t i = 0; i < count; ++i) {
    const int64_t elements = total / count + (i < total % count ? 1 : 0);
    tensors.push_back({std::to_string(i), SW_BF16, SW_TRAINED, {elements}, i / kTensorsInUnit});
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
      const char* tied_to = p.tied_to != nullptr ? p.tied_to : "";
      tensors.push_back({p.name, p.dtype, p.role, {p.shape, p.shape + p.ndim}, unit, tied_to});
    }
  }
  return tensors;
}

}  // namespace shardwise::cli
