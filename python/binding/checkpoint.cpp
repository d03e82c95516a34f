// shardwise.Checkpoint, which reads a checkpoint without ranks.
#include <nanobind/stl/filesystem.h>

#include "python/binding/classes.hpp"

namespace shardwise::python {
namespace {

using Path = std::filesystem::path;

struct Checkpoint : Handle<sw_checkpoint> {};

int stop_if_interrupted(void* /*context*/, uint64_t /*done*/, uint64_t /*total*/) {
  return is_interrupted();
}

void open(Checkpoint* self, const Path& path) {
  const char* text = c_text(path.native());
  sw_checkpoint* raw = nullptr;
  check(unchecked([&] { return sw_checkpoint_open(text, &raw); }));
  new (self) Checkpoint{{raw, sw_checkpoint_destroy}};
}

std::vector<Param> params_of(Checkpoint& checkpoint) {
  const sw_param* first = nullptr;
  size_t count = 0;
  size_t stride = 0;
  checkpoint.call(sw_checkpoint_params, &first, &count, &stride);
  std::vector<Param> params;
  for (size_t i = 0; i < count; ++i) {
    const auto& p =
        *reinterpret_cast<const sw_param*>(reinterpret_cast<const char*>(first) + i * stride);
    params.push_back(
        {.name = p.name,
         .data = {},
         .shape = {p.shape, p.shape + p.ndim},
         .dtype = p.dtype,
         .group = p.group,
         .tied_to = p.tied_to != nullptr ? std::optional<std::string>(p.tied_to) : std::nullopt,
         .role = p.role});
  }
  return params;
}

void read(Checkpoint& checkpoint, const std::string& name, const Array& values) {
  const Buffer buffer(values, "values", Access::kWrite);
  checkpoint.call(sw_checkpoint_read, c_text(name), buffer.on({}).data,
                  bytes_of(buffer.dtype, buffer.count));
}

std::optional<nb::bytes> blob(Checkpoint& checkpoint, const std::string& name,
                              std::optional<int> rank) {
  const void* data = nullptr;
  size_t bytes = 0;
  checkpoint.call(sw_checkpoint_blob, c_text(name), rank.value_or(SW_SHARED), &data, &bytes);
  return data != nullptr ? std::optional(nb::bytes(data, bytes)) : std::nullopt;
}

nb::str describe(Checkpoint& checkpoint, bool as_json) {
  const char* text = nullptr;
  checkpoint.call(sw_checkpoint_describe, as_json, &text);
  return to_text(text);
}

void verify(Checkpoint& checkpoint) {
  checkpoint.call(sw_checkpoint_verify, stop_if_interrupted, nullptr);
}

void consolidate(Checkpoint& checkpoint, const Path& out, const std::string& dtype,
                 bool with_optimizer, std::optional<uint64_t> max_file_bytes) {
  const int32_t type = dtype == "stored" ? SW_STORED_DTYPE
                       : dtype == "own"  ? SW_OWN_DTYPE
                                         : to_dtype(dtype);
  sw_consolidate_options options = SW_CONSOLIDATE_OPTIONS_INIT;
  options.dtype = type;
  options.with_optimizer = with_optimizer;
  options.max_file_bytes = max_file_bytes.value_or(0);
  options.progress = stop_if_interrupted;
  checkpoint.call(sw_checkpoint_consolidate, c_text(out.native()), &options);
}

std::optional<Path> latest(const Path& parent) {
  sw_bytes* path = nullptr;
  check(sw_checkpoint_latest(c_text(parent.native()), &path));
  return path != nullptr ? std::optional<Path>(to_bytes(path).c_str()) : std::nullopt;
}

}  // namespace

void bind_checkpoint(nb::module_& module) {
  const auto none = nb::none();
  nb::class_<Checkpoint> type(module, "Checkpoint", R"(
Reads a checkpoint or ordinary weights in one process. It needs no other rank and no GPU.

Args:
    path: A checkpoint's folder, a safetensors file, Hugging Face's index of several such files, or
        a folder that has either under its usual name.)");
  type.def("__init__", open, "path"_a);
  type.def_prop_ro(
      "ranks", [](Checkpoint& c) { return sw_checkpoint_ranks(c.shared().get()); },
      "How many ranks saved it. It is 0 for ordinary weights.");
  type.def_prop_ro("params", params_of, "The stored parameters, without their data.");
  type.def("read", read, "name"_a, "values"_a, R"(
Copies a parameter's whole weights to your array.

Args:
    name: The parameter's name.
    values: An array on the host with exactly the parameter's number of bytes. It gets them in the
        parameter's own type, with no cast.)");
  type.def("blob", blob, "name"_a, "rank"_a = none, R"(
Reads bytes of your own that a save has stored.

Args:
    name: Their name in the `blobs` or `rank_blobs` of `Engine.save`.
    rank: For one of `rank_blobs`, the rank that saved it.

Returns:
    The bytes, or None if there are none of that name.)");
  type.def("describe", describe, nb::kw_only(), "as_json"_a = false, R"(
Lists all that the checkpoint holds.

Args:
    as_json: Gives JSON, in place of a text for people.

Returns:
    The text that the command `shardwise checkpoint inspect` prints.)");
  type.def("verify", verify, R"(
Reads everything and compares the checksums. Of ordinary weights it checks only the structure.

Raises:
    FileError: Something is damaged. The message names the first such file and tensor.)");
  type.def("consolidate", consolidate, "out"_a, nb::kw_only(), "dtype"_a = "stored",
           "with_optimizer"_a = false, "max_file_bytes"_a = none, R"(
Writes the whole tensors as ordinary safetensors, which appear only once they are complete.

Args:
    out: The file to write, or with `max_file_bytes` the folder.
    dtype: The type for weights that are floats. "stored" keeps the float32 master of a trained
        weight, and "own" is the parameter's type. The others are "float32", "bfloat16" and
        "float16".
    with_optimizer: Adds "moment1/NAME", "step/NAME" and so on for each parameter.
    max_file_bytes: Writes several files of about this size at most, and Hugging Face's index.)");
  closable(type, "Closes the files. The end of a `with` block calls this method.");
  module.def("latest_checkpoint", latest, "parent"_a, R"(
Finds the checkpoint that was saved last. It needs no other rank.

Args:
    parent: A folder. The candidates are the folders in it, and that folder itself.

Returns:
    The checkpoint's path, or None if there is no checkpoint or no such folder.

Raises:
    FileError: The latest one lacks a shard, or one that cannot be read may be later.)");
}

}  // namespace shardwise::python
