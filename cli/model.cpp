#include "model.hpp"

#include <array>
#include <charconv>
#include <cmath>
#include <cstring>
#include <fstream>
#include <map>
#include <nlohmann/json.hpp>

namespace shardwise::cli {
namespace {

constexpr size_t kTensorsInUnit = 8;
// The format's own limit.
constexpr uint64_t kMaxHeaderBytes = 100'000'000;

void require(bool condition, const std::string& complaint) {
  if (!condition) throw std::runtime_error(complaint);
}

int64_t parse_count(const std::string& text) {
  const std::map<std::string, double> factors = {{"", 1},    {"K", 1e3}, {"M", 1e6},
                                                 {"B", 1e9}, {"G", 1e9}, {"T", 1e12}};
  double value = 0;
  std::string suffix = std::from_chars(text.data(), text.data() + text.size(), value).ptr;
  for (char& letter : suffix)
    letter = static_cast<char>(std::toupper(static_cast<unsigned char>(letter)));
  value *= factors.contains(suffix) ? factors.at(suffix) : 0;
  require(value >= 1 && value <= 1e15,
          "\"" + text + "\" is not a number of parameters from 1 to 1e15, such as 124M or 7e9");
  return std::llround(value);
}

nlohmann::json read_header(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  require(file.is_open(), std::strerror(errno));
  std::array<unsigned char, 8> prefix{};
  file.read(reinterpret_cast<char*>(prefix.data()), prefix.size());
  uint64_t bytes = 0;
  for (size_t i = 0; i < prefix.size(); ++i) bytes |= uint64_t{prefix[i]} << 8 * i;
  require(file.good() && bytes <= kMaxHeaderBytes, "it is not a safetensors file");
  std::string text(bytes, '\0');
  require(file.read(text.data(), std::ssize(text)).good(), "its header is cut short");
  nlohmann::json header = nlohmann::json::parse(text, nullptr, false);
  require(header.is_object(), "its header is not a JSON object");
  return header;
}

// What cannot be trained counts as frozen, in a type of its size.
Tensor to_tensor(const std::string& name, const nlohmann::json& entry) {
  static const std::map<std::string, std::pair<sw_dtype, sw_role>> types = {
      {"F32", {SW_F32, SW_TRAINED}},  {"BF16", {SW_BF16, SW_TRAINED}},
      {"F16", {SW_F16, SW_TRAINED}},  {"F64", {SW_F64, SW_FROZEN}},
      {"I64", {SW_I64, SW_FROZEN}},   {"U64", {SW_I64, SW_FROZEN}},
      {"I32", {SW_I32, SW_FROZEN}},   {"U32", {SW_I32, SW_FROZEN}},
      {"I16", {SW_F16, SW_FROZEN}},   {"U16", {SW_F16, SW_FROZEN}},
      {"I8", {SW_U8, SW_FROZEN}},     {"U8", {SW_U8, SW_FROZEN}},
      {"BOOL", {SW_U8, SW_FROZEN}},   {"F8_E4M3", {SW_U8, SW_FROZEN}},
      {"F8_E5M2", {SW_U8, SW_FROZEN}}};
  const std::string title = "tensor \"" + name + "\"";
  require(entry.contains("dtype") && entry["dtype"].is_string() && entry.contains("shape") &&
              entry["shape"].is_array(),
          title + " lacks a dtype or a shape");
  const auto type = types.find(entry["dtype"].get<std::string>());
  require(type != types.end(), title + " has the unknown type " + entry["dtype"].dump());
  Tensor tensor{name, type->second.first, type->second.second, {}, 0};
  for (const nlohmann::json& extent : entry["shape"]) {
    require(extent.is_number_unsigned(), title + " has a shape that is not of whole numbers");
    tensor.shape.push_back(extent.get<int64_t>());
  }
  return tensor;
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

std::vector<Tensor> read_safetensors(const std::vector<std::string>& paths) {
  std::vector<Tensor> tensors;
  std::map<std::string, size_t> units;
  for (const std::string& path : paths) {
    try {
      const nlohmann::json header = read_header(path);
      for (const auto& entry : header.items()) {
        if (entry.key() == "__metadata__") continue;
        tensors.push_back(to_tensor(entry.key(), entry.value()));
        tensors.back().unit = units.emplace(unit_name(entry.key()), units.size()).first->second;
      }
    } catch (const std::runtime_error& error) {
      throw std::runtime_error(path + ": " + error.what());
    }
  }
  return tensors;
}

}  // namespace shardwise::cli
