#include "checkpoint/manifest.hpp"

#include <bit>
#include <set>

#include "checkpoint/json.hpp"
#include "comm/membership.hpp"

namespace shardwise::checkpoint {
namespace {

constexpr std::array kRoles = {"trained", "frozen", "buffer"};
constexpr std::array kAlgorithms = {"adamw", "adam", "sgd", "external"};

// The settings that an algorithm has.
std::map<std::string, double Optimizer::*> settings_of(Algorithm algorithm) {
  using O = Optimizer;
  if (algorithm == Algorithm::kExternal) return {};
  if (algorithm == Algorithm::kSgd) {
    return {{"lr", &O::lr},
            {"weight_decay", &O::weight_decay},
            {"momentum", &O::momentum},
            {"dampening", &O::dampening}};
  }
  return {{"lr", &O::lr},
          {"weight_decay", &O::weight_decay},
          {"beta1", &O::beta1},
          {"beta2", &O::beta2},
          {"eps", &O::eps}};
}

std::optional<int64_t> as_whole(const Json& value) {
  if (value.is_number_unsigned() && value.get<uint64_t>() > INT64_MAX) return std::nullopt;
  if (value.is_number_integer()) return value.get<int64_t>();
  const double x = value.is_number() ? value.get<double>() : NAN;
  return std::abs(x) <= 0x1p53 && x == std::floor(x) ? std::optional(static_cast<int64_t>(x))
                                                     : std::nullopt;
}

int64_t whole(const Json& value, const char* what, int64_t least, int64_t most) {
  const std::optional<int64_t> number = as_whole(value);
  demand(number && *number >= least && *number <= most, what, " must be a whole number from ",
         least, " to ", most);
  return *number;
}

const Json::array_t& list(const Json& value) { return value.get_ref<const Json::array_t&>(); }

std::string name_in(const Json& value) {
  auto name = value.get<std::string>();
  demand(!name.empty() && name.size() <= kMaxNameBytes && name.find('\0') == name.npos,
         "a name must have from 1 to ", kMaxNameBytes, " bytes, and no NUL");
  return name;
}

uint64_t from_hex(const Json& value) {
  const auto digits = value.get<std::string>();
  uint64_t number = 0;
  std::from_chars(digits.data(), digits.data() + digits.size(), number, 16);
  demand(hex(number) == digits, "a generation or a checksum must be 16 hexadecimal digits");
  return number;
}

template <class Enum, size_t kCount>
Enum choice(const Json& value, const std::array<const char*, kCount>& names, const char* what) {
  const auto found = std::find(names.begin(), names.end(), value.get<std::string>());
  demand(found != names.end(), "its ", what, " is not known");
  return static_cast<Enum>(found - names.begin());
}

// The values alone, whatever the spacing, the order of keys and the spelling of numbers.
void append_values(const Json& value, std::string& out) {
  if (value.is_object()) {
    out += '{';
    for (const auto& item : value.items()) {
      out += cat(item.key().size(), ":", item.key());
      append_values(item.value(), out);
    }
    out += '}';
  } else if (value.is_array()) {
    out += '[';
    for (const Json& item : value) append_values(item, out);
    out += ']';
  } else if (value.is_string()) {
    out +=
        cat(value.get_ref<const std::string&>().size(), ":", value.get_ref<const std::string&>());
  } else if (value.is_number()) {
    const std::optional<int64_t> number = as_whole(value);
    out += number ? cat(*number, ";") : cat("x", hex(std::bit_cast<uint64_t>(value.get<double>())));
  } else {
    out += value.dump();
  }
}

// `params` has the values of the items of that list, which the tree lacks.
uint64_t checksum_of(const Json& root, const std::string& params) {
  std::string values = "{";
  for (const auto& item : root.items()) {
    if (item.key() == "checksum") continue;
    append_values(item.key(), values);
    item.key() == "parameters" ? append(values, cat("[", params, "]"))
                               : append_values(item.value(), values);
  }
  values += '}';
  return checksum(std::as_bytes(std::span(values)));
}

Json to_json(const std::vector<Optimizer>& groups) {
  Json all = Json::array();
  for (const Optimizer& group : groups) {
    Json& one = all.emplace_back(
        object_of({{"algorithm", kAlgorithms[static_cast<size_t>(group.algorithm)]}}));
    for (const auto& [name, setting] : settings_of(group.algorithm)) one[name] = group.*setting;
    if (group.algorithm == Algorithm::kSgd) one["nesterov"] = group.nesterov != 0;
  }
  return all;
}

Optimizer to_group(const Json& json) {
  Optimizer group{choice<Algorithm>(json.at("algorithm"), kAlgorithms, "algorithm")};
  for (const auto& [name, setting] : settings_of(group.algorithm))
    group.*setting = json.at(name).get<double>();
  if (group.algorithm == Algorithm::kSgd) group.nesterov = json.at("nesterov").get<bool>() ? 1 : 0;
  group.validate();
  return group;
}

// A manifest counts the elements that a shard has, and one of those may be several of its carrier.
size_t piece_unit(const ElementType& type) { return carrier_count(type_in_shard(type), 1); }

Json to_json(const StoredParam& param, const Manifest& manifest) {
  Json json = object_of({{"name", param.name}});
  if (param.tie) {
    json["tied_to"] = manifest.params[*param.tie].name;
    return json;
  }
  json["dtype"] = param.type->file_name;
  json["shape"] = param.shape;
  json["role"] = name_of(param.role);
  Json& pieces = json["pieces"] = Json::array();
  for (const Piece& piece : param.pieces) {
    pieces.push_back(std::array{piece.file, piece.count / piece_unit(*param.type)});
  }
  if (param.role != Role::kTrained) return json;
  json["group"] = param.group;
  json["step"] = param.step;
  json["states"] = param.states;
  return json;
}

void read_pieces(const Json& json, StoredParam& param) {
  const size_t unit = piece_unit(*param.type);
  size_t left = param.count() / unit;
  std::set<size_t> files;
  for (const Json& pair : list(json)) {
    const size_t file = whole(pair.at(0), "a piece's rank", 0, kMaxRanks - 1);
    const size_t count = whole(pair.at(1), "a piece's count", 1, static_cast<int64_t>(left));
    demand(files.insert(file).second, "it has two pieces in one file");
    param.pieces.push_back({file, count * unit});
    left -= count;
  }
  demand(left == 0, "its pieces lack ", left, " elements");
}

StoredParam to_param(const Json& json, std::string name) {
  StoredParam param{std::move(name),
                    &type_named(json.at("dtype").get<std::string>()),
                    {},
                    choice<Role>(json.at("role"), kRoles, "role")};
  for (const Json& extent : list(json.at("shape")))
    param.shape.push_back(whole(extent, "an extent", 0, INT64_MAX));
  read_pieces(json.at("pieces"), param);
  if (param.role != Role::kTrained) return param;
  demand(param.type->is_trainable(), "its type cannot be trained");
  param.group = whole(json.at("group"), "its group", 0, kMaxGroups);
  param.step = whole(json.at("step"), "its step", 0, INT64_MAX - 1);
  for (const Json& state : list(json.at("states"))) param.states.push_back(name_in(state));
  return param;
}

class ParamReader {
 public:
  // An error waits for `finish`: a later format may have other parameters, and should say so.
  void take(const Json& json) {
    if (failure_) return;
    append_values(json, values);
    try {
      const std::string name = name_in(json.at("name"));
      about(cat("parameter ", in_quotes(name)), [&] {
        params_.push_back(json.contains("tied_to") ? tied(name, name_in(json["tied_to"]))
                                                   : to_param(json, name));
      });
      demand(earlier_.emplace(name, earlier_.size()).second, "two parameters are named ",
             in_quotes(name));
    } catch (const std::exception&) {
      failure_ = std::current_exception();
    }
  }

  std::vector<StoredParam> finish(const Manifest& manifest) {
    if (failure_) std::rethrow_exception(failure_);
    demand(!params_.empty(), "it has no parameters");
    for (const StoredParam& param : params_) {
      bool fits = param.tie || param.role != Role::kTrained || param.group < manifest.groups.size();
      for (const Piece& piece : param.pieces) fits &= piece.file < manifest.seals.size();
      if (!fits)
        fail(Status::kFile, "parameter ", in_quotes(param.name),
             " has a group or a rank that there is not");
    }
    return std::move(params_);
  }

  // For the checksum.
  std::string values;

 private:
  StoredParam tied(const std::string& name, const std::string& other) const {
    const auto tie = earlier_.find(other);
    demand(tie != earlier_.end() && !params_[tie->second].tie,
           "it is not tied to an earlier parameter that has values");
    const StoredParam& owner = params_[tie->second];
    return {name, owner.type, owner.shape, owner.role, tie->second};
  }

  std::vector<StoredParam> params_;
  std::unordered_map<std::string, size_t> earlier_;
  std::exception_ptr failure_;
};

Manifest to_manifest(std::string_view text) {
  ParamReader params;
  const Json root = parse_tree(text, [&](const Json& one) { params.take(one); });
  demand(root.is_object() && root.value("format", Json()) == "shardwise",
         "it is not a Shardwise manifest");
  const int64_t version = whole(root.at("version"), "its version", 1, INT32_MAX);
  demand(version <= kFormatVersion, "it has format ", version, ", and this Shardwise reads up to ",
         kFormatVersion, ": use a newer one");
  Manifest manifest;
  manifest.generation = hex(from_hex(root.at("generation")));
  manifest.time = whole(root.at("time"), "its time", 0, int64_t{1} << 56);
  for (const Json& file : list(root.at("files"))) {
    const uint64_t bytes = whole(file.at("bytes"), "a file's size", 0, INT64_MAX);
    manifest.seals.push_back({bytes, from_hex(file.at("checksum"))});
  }
  demand(!manifest.seals.empty() && manifest.seals.size() <= kMaxRanks, "it must have from 1 to ",
         kMaxRanks, " files");
  for (const Json& group : list(root.at("groups"))) {
    about(cat("group ", manifest.groups.size()),
          [&] { manifest.groups.push_back(to_group(group)); });
  }
  if (root.contains("scaler")) {
    const auto scale = root["scaler"].at("scale").get<double>();
    demand(scale >= FLT_MIN && scale <= FLT_MAX, "its loss scale is out of range");
    const int64_t good_steps =
        whole(root["scaler"].at("good_steps"), "good_steps", 0, INT32_MAX - 1);
    manifest.scaler = {static_cast<float>(scale), static_cast<int32_t>(good_steps)};
  }
  if (root.contains("rotation")) {
    for (const Json& mark : list(root["rotation"])) manifest.rotation.push_back(from_hex(mark));
  }
  demand(list(root.at("parameters")).empty(), "each of its parameters must be an object");
  manifest.params = params.finish(manifest);

  demand(from_hex(root.at("checksum")) == checksum_of(root, params.values),
         "it is damaged: its values do not match its checksum");
  return manifest;
}

}  // namespace

std::string StoredParam::describe() const {
  return cat(type->file_name, "[", joined(shape, ", "), "]");
}

const char* name_of(Role role) { return kRoles[static_cast<size_t>(role)]; }

std::string format_groups(const std::vector<Optimizer>& groups) { return to_json(groups).dump(); }

std::string format_manifest(const Manifest& manifest) {
  Json root = object_of({{"format", "shardwise"},
                         {"version", kFormatVersion},
                         {"generation", manifest.generation},
                         {"time", manifest.time},
                         {"groups", to_json(manifest.groups)}});
  // A null that turns into a list is left broken if memory runs out, so each starts as one.
  root["files"] = Json::array();
  if (!manifest.rotation.empty()) root["rotation"] = Json::array();
  for (const FileChecksum& seal : manifest.seals) {
    root["files"].push_back(
        object_of({{"bytes", seal.file_bytes}, {"checksum", hex(seal.checksum)}}));
  }
  if (manifest.scaler) {
    root["scaler"] =
        object_of({{"scale", manifest.scaler->scale}, {"good_steps", manifest.scaler->good_steps}});
  }
  for (const uint64_t mark : manifest.rotation) root["rotation"].push_back(hex(mark));
  demand(manifest.groups.size() <= kMaxGroups, "a checkpoint is limited to ", kMaxGroups,
         " groups");

  // A line for each parameter.
  std::string values;
  std::string lines;
  for (const StoredParam& param : manifest.params) {
    const Json json = to_json(param, manifest);
    append_values(json, values);
    lines += cat(lines.empty() ? "[\n  " : ",\n  ", json.dump());
  }
  root["parameters"] = Json::array();
  root["checksum"] = hex(checksum_of(root, values));
  std::string text;
  for (const auto& item : root.items()) {
    text += cat(text.empty() ? "{" : ",", "\n \"", item.key(), "\": ");
    text += item.key() == "parameters" ? lines + "\n ]" : item.value().dump();
  }
  demand(text.size() < kMaxJsonBytes, "the manifest is past the limit of ", kMaxJsonBytes,
         " bytes");
  return text + "\n}\n";
}

Manifest parse_manifest(std::string_view json) {
  return as_file_errors([&] { return to_manifest(json); });
}

}  // namespace shardwise::checkpoint
