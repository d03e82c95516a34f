// The targets for stored files: shards and other safetensors files, manifests, and lists of files.
#include "checkpoint/index.hpp"
#include "checkpoint/legacy_set.hpp"
#include "checkpoint/manifest.hpp"
#include "tests/fuzz/targets.hpp"

namespace shardwise::test::fuzz {
namespace {

using namespace checkpoint;

template <class Read>
bool accepts_file(const Read& read) {
  try {
    read();
    return true;
  } catch (const Error& error) {
    insist(error.status() == Status::kFile, "a bad file is reported as one");
    return false;
  }
}

// Reads every tensor, and returns where the first of them ends in the file.
size_t read_tensors(std::string_view bytes, std::optional<FileChecksum> expected) {
  const auto copy = [bytes](uint64_t offset, std::span<std::byte> into) {
    insist(offset <= bytes.size() && into.size() <= bytes.size() - offset,
           "reads stay in the file");
    bytes.copy(reinterpret_cast<char*>(into.data()), into.size(), offset);
  };
  const TensorReader reader(File::in_memory("the input", bytes.size(), copy), expected);
  const std::vector<TensorInfo>& tensors = reader.tensors();
  for (const TensorInfo& info : tensors) {
    insist(info.end <= bytes.size() && reader.find(info.name) == &info, "a tensor is in the file");
    std::vector<std::byte> data(byte_count(*info.type, info.shape));
    reader.read(info, 0, data);
    if (!data.empty()) reader.read(info, 1, std::span(data).subspan(1));
  }
  return tensors.empty() ? 0 : bytes.size() - tensors.back().end + tensors[0].end;
}

// Anyone can make a checksum that fits. So this also tries the one of a stored shard, which ends
// with the first tensor, and the one of a snapshot's shard, which ends with the header.
bool run_safetensors(std::string_view bytes) {
  return accepts_file([&] {
    const size_t first_end = read_tensors(bytes, std::nullopt);
    const size_t header_end = sizeof(uint64_t) + net::Unpacker(bytes).take<uint64_t>();
    for (const size_t end : {first_end, header_end}) {
      const FileChecksum fitting{bytes.size(), checksum(bytes.substr(0, end))};
      accepts_file([&] { read_tensors(bytes, fitting); });
    }
  });
}

// The checksum is compared last, so that input which fails it has been through all the rest.
bool run_manifest(std::string_view bytes) {
  return accepts_file([&] {
    const Manifest manifest = parse_manifest(bytes);
    const std::string text = format_manifest(manifest);
    insist(text.size() <= max_json_bytes(manifest), "the bound on a manifest's size holds");
    insist(format_manifest(parse_manifest(text)) == text, "a manifest is written as it was read");
    Manifest of_two_engines = manifest;
    of_two_engines.append(manifest);
    of_two_engines.remove_frozen();
    for (const StoredParam& param : of_two_engines.params) {
      insist(!param.tie || of_two_engines.params.at(*param.tie).shape == param.shape,
             "a tie outlasts the joining of manifests");
    }
  });
}

void insist_is_beside_list(const Path& name) {
  insist(name.filename() == name && !name.empty() && name != "." && name != ".." &&
             name.native().find('\0') == std::string::npos,
         "a list names only what is in its own folder");
}

// The input is read both as the index of a model in several files, and as optimizers.json.
bool run_index(std::string_view bytes) {
  const bool is_index = accepts_file([&] {
    for (const auto& [tensor, file] : parse_index(bytes)) insist_is_beside_list(file);
  });
  const bool is_set_list = accepts_file([&] {
    for (const Path& member : parse_set_list(bytes)) insist_is_beside_list(member);
  });
  return is_index || is_set_list;
}

StoredParam stored(std::string name, const char* type, std::vector<int64_t> shape, Role role) {
  StoredParam param{
      .name = std::move(name), .type = &type_named(type), .shape = std::move(shape), .role = role};
  param.pieces = {{.file = 0, .count = param.count()}};
  return param;
}

// It has every optional key, and every kind of group and of parameter.
Manifest full_manifest() {
  Manifest manifest;
  manifest.generation = hex(1);
  manifest.files = {{.file_bytes = 100, .checksum = 2}, {.file_bytes = 200, .checksum = 3}};
  manifest.groups = {
      {.optimizer = {.algorithm = Algorithm::kAdamW}},
      {.optimizer = {.algorithm = Algorithm::kSgd}, .scaler = {{.scale = 8, .good_steps = 1}}},
      {.optimizer = {.algorithm = Algorithm::kExternal}}};
  manifest.scaler = {.scale = 1024, .good_steps = 7};
  manifest.rotation = {4, 5};
  manifest.frozen_checksum = 6;
  StoredParam trained = stored("w", "BF16", {2, 3}, Role::kTrained);
  trained.states = {"moment1", "moment2", "weights.sent"};
  trained.pieces = {{.file = 1, .count = 4}, {.file = 0, .count = 2}};
  StoredParam tied = stored("tied", "BF16", {2, 3}, Role::kTrained);
  tied.tie = 0;
  manifest.params = {trained, tied, stored("packed", "F4", {2, 4}, Role::kFrozen),
                     stored("complex", "C128", {}, Role::kBuffer),
                     stored("flags", "BOOL", {3}, Role::kBuffer)};
  return manifest;
}

}  // namespace

Target safetensors_target() {
  const std::string data = "01";
  const std::string with_table =
      R"({"/checksums":{"dtype":"I64","shape":[1],"data_offsets":[0,8]},)"
      R"("w":{"dtype":"U8","shape":[2],"data_offsets":[8,10]}})";
  const std::string without_table =
      R"({"__metadata__":{"format":"pt"},"w":{"dtype":"F4","shape":[2,2],"data_offsets":[0,2]}})";
  return {
      .name = "safetensors",
      .run = run_safetensors,
      .samples = {net::pack(with_table, checksum(data)) + data, net::pack(without_table) + data}};
}

Target manifest_target() {
  return {.name = "manifest", .run = run_manifest, .samples = {format_manifest(full_manifest())}};
}

Target index_target() {
  return {
      .name = "index",
      .run = run_index,
      .samples = {
          R"({"metadata":{"total_size":8},"weight_map":{"a":"1.safetensors","b":"2.safetensors"}})",
          R"({"folders":["optimizer-0-0f84b547b4c84a46b3deeadf024d49ed"]})"}};
}

}  // namespace shardwise::test::fuzz
