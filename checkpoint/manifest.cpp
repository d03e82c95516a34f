#include "checkpoint/manifest.hpp"

#include <bit>
#include <set>

#include "checkpoint/json.hpp"
#include "comm/membership.hpp"

namespace shardwise::checkpoint {
namespace {

constexpr std::array kRoles = {"trained", "frozen", "buffer"};
constexpr std::array kAlgorithms = {"adamw", "adam", "sgd", "external"};

// Returns the settings that an algorithm has, by their names in JSON.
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

std::optional<int64_t> as_integer(const Json& value) {
  if (value.is_number_unsigned() && value.get<uint64_t>() > INT64_MAX) return std::nullopt;
  if (value.is_number_integer()) return value.get<int64_t>();
  const double x = value.is_number() ? value.get<double>() : NAN;
  return std::abs(x) <= 0x1p53 && x == std::floor(x) ? std::optional(static_cast<int64_t>(x))
                                                     : std::nullopt;
}

// Reads an integer, and throws unless it is within the bounds.
int64_t integer_in(const Json& value, const char* what, int64_t least, int64_t most) {
  const std::optional<int64_t> number = as_integer(value);
  require_file(number && *number >= least && *number <= most, what, " must be a whole number from ",
               least, " to ", most);
  return *number;
}

const Json::array_t& as_list(const Json& value) { return value.get_ref<const Json::array_t&>(); }

std::string to_name(const Json& value) {
  auto name = value.get<std::string>();
  require_file(!name.empty() && name.size() <= kMaxNameBytes && name.find('\0') == name.npos,
               "a name must have from 1 to ", kMaxNameBytes, " bytes, and no NUL");
  return name;
}

uint64_t from_hex(const Json& value) {
  const auto digits = value.get<std::string>();
  uint64_t number = 0;
  std::from_chars(digits.data(), digits.data() + digits.size(), number, 16);
  require_file(hex(number) == digits, "a generation or a checksum must be 16 hexadecimal digits");
  return number;
}

template <class Enum, size_t kCount>
Enum choice(const Json& value, const std::array<const char*, kCount>& names, const char* what) {
  const auto found = std::find(names.begin(), names.end(), value.get<std::string>());
  require_file(found != names.end(), "its ", what, " is not known");
  return static_cast<Enum>(found - names.begin());
}

// Appends the canonical form of a value, which the checksum covers. It does not depend on spacing,
// the order of keys or the spelling of numbers.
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
    const std::optional<int64_t> number = as_integer(value);
    out += number ? cat(*number, ";") : cat("x", hex(std::bit_cast<uint64_t>(value.get<double>())));
  } else {
    out += value.dump();
  }
}

// Returns the checksum of a manifest. `params` is the canonical form of the items of "parameters",
// which the tree lacks.
uint64_t checksum_of(const Json& root, const std::string& params) {
  std::string values = "{";
  for (const auto& item : root.items()) {
    if (item.key() == "checksum") continue;
    append_values(item.key(), values);
    if (item.key() == "parameters") {
      values += cat("[", params, "]");
    } else {
      append_values(item.value(), values);
    }
  }
  values += '}';
  return checksum(values);
}

// Adds the key "scaler" to the manifest or to a group, if there is a scaler.
void write_scaler(const std::optional<Scaler::Progress>& scaler, Json& json) {
  if (!scaler) return;
  json["scaler"] = object_of({{"scale", scaler->scale}, {"good_steps", scaler->good_steps}});
}

std::optional<Scaler::Progress> read_scaler(const Json& json) {
  if (!json.contains("scaler")) return std::nullopt;
  const auto scale = json["scaler"].at("scale").get<double>();
  require_file(scale >= FLT_MIN && scale <= FLT_MAX, "its loss scale is out of range");
  const int64_t steps = integer_in(json["scaler"].at("good_steps"), "good_steps", 0, INT32_MAX - 1);
  return {{.scale = static_cast<float>(scale), .good_steps = static_cast<int32_t>(steps)}};
}

Json to_json(const std::vector<StoredGroup>& groups) {
  Json all = Json::array();
  for (const auto& [group, scaler] : groups) {
    Json& one = all.emplace_back(
        object_of({{"algorithm", kAlgorithms[static_cast<size_t>(group.algorithm)]}}));
    for (const auto& [name, setting] : settings_of(group.algorithm)) one[name] = group.*setting;
    if (group.algorithm == Algorithm::kSgd) one["nesterov"] = group.nesterov != 0;
    write_scaler(scaler, one);
  }
  return all;
}

StoredGroup to_group(const Json& json) {
  Optimizer group{.algorithm = choice<Algorithm>(json.at("algorithm"), kAlgorithms, "algorithm")};
  for (const auto& [name, setting] : settings_of(group.algorithm))
    group.*setting = json.at(name).get<double>();
  if (group.algorithm == Algorithm::kSgd) group.nesterov = json.at("nesterov").get<bool>() ? 1 : 0;
  group.validate();
  return {.optimizer = group, .scaler = read_scaler(json)};
}

// Returns how many elements of a type's carrier make one element of a shard file, which is what the
// JSON counts.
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
  for (const StoredPiece& piece : param.pieces) {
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
  for (const Json& pair : as_list(json)) {
    const size_t file = integer_in(pair.at(0), "a piece's rank", 0, kMaxRanks - 1);
    const size_t count = integer_in(pair.at(1), "a piece's count", 1, static_cast<int64_t>(left));
    require_file(files.insert(file).second, "it has two pieces in one file");
    param.pieces.push_back({.file = file, .count = count * unit});
    left -= count;
  }
  require_file(left == 0, "its pieces lack ", left, " elements");
}

StoredParam to_param(const Json& json, std::string name) {
  StoredParam param{.name = std::move(name),
                    .type = &type_named(json.at("dtype").get<std::string>()),
                    .shape = {},
                    .role = choice<Role>(json.at("role"), kRoles, "role")};
  for (const Json& extent : as_list(json.at("shape")))
    param.shape.push_back(integer_in(extent, "an extent", 0, INT64_MAX));
  read_pieces(json.at("pieces"), param);
  if (param.role != Role::kTrained) return param;
  require_file(param.type->is_trainable(), "its type cannot be trained");
  param.group = integer_in(json.at("group"), "its group", 0, kMaxGroups);
  param.step = integer_in(json.at("step"), "its step", 0, INT64_MAX - 1);
  for (const Json& state : as_list(json.at("states"))) param.states.push_back(to_name(state));
  return param;
}

// Takes the items of "parameters" one by one as they are parsed, so that no tree of them is built.
class ParamReader {
 public:
  // Reads one item. An error waits for `finish`, since a later format may have other items, and
  // the error should then be about the version.
  void take(const Json& json) {
    if (failure_) return;
    append_values(json, values);
    try {
      const std::string name = to_name(json.at("name"));
      about(cat("parameter ", in_quotes(name)), [&] {
        params_.push_back(json.contains("tied_to") ? tied(name, to_name(json["tied_to"]))
                                                   : to_param(json, name));
      });
      require_file(earlier_.emplace(name, earlier_.size()).second, "two parameters are named ",
                   in_quotes(name));
    } catch (const std::exception&) {
      failure_ = std::current_exception();
    }
  }

  std::vector<StoredParam> finish(const Manifest& manifest) {
    if (failure_) std::rethrow_exception(failure_);
    require_file(!params_.empty(), "it has no parameters");
    for (const StoredParam& param : params_) {
      bool fits = param.tie || param.role != Role::kTrained || param.group < manifest.groups.size();
      for (const StoredPiece& piece : param.pieces) fits &= piece.file < manifest.files.size();
      if (!fits)
        fail(Status::kFile, "parameter ", in_quotes(param.name),
             " has a group or a rank that there is not");
    }
    return std::move(params_);
  }

  // The canonical form of the items, for the checksum.
  std::string values;

 private:
  StoredParam tied(const std::string& name, const std::string& other) const {
    const auto tie = earlier_.find(other);
    require_file(tie != earlier_.end() && !params_[tie->second].tie,
                 "it is not tied to an earlier parameter that has values");
    const StoredParam& owner = params_[tie->second];
    return {.name = name,
            .type = owner.type,
            .shape = owner.shape,
            .role = owner.role,
            .tie = tie->second};
  }

  std::vector<StoredParam> params_;
  std::unordered_map<std::string, size_t> earlier_;
  std::exception_ptr failure_;
};

Manifest to_manifest(const Json& root, ParamReader& params) {
  require_file(root.is_object() && is_text(root.value("format", Json()), "shardwise"),
               "it is not a Shardwise manifest");
  const int64_t version = integer_in(root.at("version"), "its version", 1, INT32_MAX);
  require_file(version <= kFormatVersion, "it has format ", version,
               ", and this Shardwise reads up to ", kFormatVersion, ": use a newer one");
  Manifest manifest;
  manifest.generation = hex(from_hex(root.at("generation")));
  manifest.time = integer_in(root.at("time"), "its time", 0, int64_t{1} << 56);
  for (const Json& file : as_list(root.at("files"))) {
    const uint64_t bytes = integer_in(file.at("bytes"), "a file's size", 0, INT64_MAX);
    manifest.files.push_back({.file_bytes = bytes, .checksum = from_hex(file.at("checksum"))});
  }
  require_file(!manifest.files.empty() && manifest.files.size() <= kMaxRanks,
               "it must have from 1 to ", kMaxRanks, " files");
  for (const Json& group : as_list(root.at("groups"))) {
    about(cat("group ", manifest.groups.size()),
          [&] { manifest.groups.push_back(to_group(group)); });
  }
  manifest.scaler = read_scaler(root);
  if (root.contains("rotation")) {
    for (const Json& id : as_list(root["rotation"])) manifest.rotation.push_back(from_hex(id));
  }
  if (root.contains("frozen_checksum"))
    manifest.frozen_checksum = from_hex(root["frozen_checksum"]);
  require_file(as_list(root.at("parameters")).empty(), "each of its parameters must be an object");
  manifest.params = params.finish(manifest);

  require_file(from_hex(root.at("checksum")) == checksum_of(root, params.values),
               "it is damaged: its values do not match its checksum");
  return manifest;
}

}  // namespace

std::string StoredParam::describe() const {
  return cat(type->file_name, "[", joined(shape, ", "), "]");
}

const char* name_of(Role role) { return kRoles[static_cast<size_t>(role)]; }

std::string format_groups(const std::vector<StoredGroup>& groups) {
  Json json = to_json(groups);
  std::string text = json.dump();
  free_tree(json);
  return text;
}

void Manifest::append(Manifest other) {
  const size_t first_param = params.size();
  for (StoredParam& param : other.params) {
    if (param.tie) *param.tie += first_param;
    if (param.role == Role::kTrained) param.group += groups.size();
    for (StoredPiece& piece : param.pieces) piece.file += files.size();
    params.push_back(std::move(param));
  }
  for (const StoredGroup& group : other.groups) groups.push_back({group.optimizer, other.scaler});
  files.insert(files.end(), other.files.begin(), other.files.end());
}

void Manifest::remove_frozen() {
  std::vector<size_t> new_index;
  size_t kept = 0;
  for (StoredParam& param : params) {
    new_index.push_back(kept);
    if (param.role != Role::kFrozen) ++kept;
    if (param.tie) param.tie = new_index[*param.tie];
  }
  std::erase_if(params, [](const StoredParam& param) { return param.role == Role::kFrozen; });
}

uint64_t Manifest::progress() const {
  uint64_t steps = 1;
  for (const StoredParam& param : params) steps += param.step;
  return steps;
}

void Manifest::require_unique_names() const {
  std::set<std::string_view> names;
  for (const StoredParam& param : params) {
    require(names.insert(param.name).second, "two parameters or buffers are named \"", param.name,
            "\"");
  }
}

// Each constant covers the keys, the punctuation and the longest spelling of the numbers.
size_t max_json_bytes(const Manifest& manifest) {
  size_t bytes = 320 + 64 * manifest.files.size() + 320 * manifest.groups.size() +
                 20 * manifest.rotation.size();
  for (const StoredParam& param : manifest.params) {
    bytes +=
        128 + in_quotes(param.name).size() + 20 * param.shape.size() + 32 * param.pieces.size();
    if (param.tie) bytes += in_quotes(manifest.params[*param.tie].name).size();
    for (const std::string& state : param.states) bytes += in_quotes(state).size() + 1;
  }
  return bytes;
}

std::string format_manifest(const Manifest& manifest) {
  Json root = object_of({{"format", "shardwise"},
                         {"version", kFormatVersion},
                         {"generation", manifest.generation},
                         {"time", manifest.time}});
  root["groups"] = to_json(manifest.groups);
  // A null that turns into a list is left broken if memory runs out, so each starts as one.
  root["files"] = Json::array();
  if (!manifest.rotation.empty()) root["rotation"] = Json::array();
  for (const FileChecksum& file : manifest.files) {
    root["files"].push_back(
        object_of({{"bytes", file.file_bytes}, {"checksum", hex(file.checksum)}}));
  }
  write_scaler(manifest.scaler, root);
  for (const uint64_t id : manifest.rotation) root["rotation"].push_back(hex(id));
  if (manifest.frozen_checksum) root["frozen_checksum"] = hex(*manifest.frozen_checksum);
  require_file(manifest.groups.size() <= kMaxGroups, "a checkpoint is limited to ", kMaxGroups,
               " groups");

  // A line for each parameter.
  std::string values;
  std::string lines;
  for (const StoredParam& param : manifest.params) {
    Json json = to_json(param, manifest);
    append_values(json, values);
    lines += cat(lines.empty() ? "[\n  " : ",\n  ", json.dump());
    free_tree(json);
  }
  root["parameters"] = Json::array();
  root["checksum"] = hex(checksum_of(root, values));
  std::string text;
  for (const auto& item : root.items()) {
    text += cat(text.empty() ? "{" : ",", "\n \"", item.key(), "\": ");
    text += item.key() == "parameters" ? lines + "\n ]" : item.value().dump();
  }
  free_tree(root);
  require_file(text.size() < kMaxJsonBytes, "the manifest is past the limit of ", kMaxJsonBytes,
               " bytes");
  return text + "\n}\n";
}

Manifest parse_manifest(std::string_view json) {
  return as_file_errors([&] {
    ParamReader params;
    Json root = parse_tree(json, [&](const Json& one) { params.take(one); });
    Manifest manifest = to_manifest(root, params);
    free_tree(root);
    return manifest;
  });
}

}  // namespace shardwise::checkpoint
