#include "model.hpp"

#include <map>

#include "shardwise/shardwise.hpp"

namespace shardwise::cli {
namespace {

constexpr size_t kTensorsInUnit = 8;

std::string unit_name(const std::string& name) {
  for (size_t start = 0, end = 0; (end = name.find('.', start)) != name.npos; start = end + 1) {
    if (end > start && name.find_first_not_of("0123456789", start) == end)
      return name.substr(0, end);
  }
  return name.substr(0, name.rfind('.'));
}

}  // namespace

std::vector<Tensor> even_model(int64_t total, size_t units) {
  const int64_t pieces = std::min<int64_t>(total, units * kTensorsInUnit);
  std::vector<Tensor> tensors;
  tensors.reserve(pieces);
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
