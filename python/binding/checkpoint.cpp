// Binds the saves, snapshots and loads of engines, and shardwise.Checkpoint.
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/pair.h>

#include <deque>
#include <functional>

#include "python/binding/classes.hpp"

namespace shardwise::python {
namespace {

using Path = std::filesystem::path;
using Names = std::optional<std::vector<std::string>>;
using Renames = std::optional<std::map<std::string, std::string>>;
using Blobs = std::optional<std::map<std::string, nb::bytes>>;
using Buffers = std::optional<std::vector<Param>>;
using Engines = std::optional<std::vector<Engine*>>;

// The other engines of a save or a load, which are in use for the time of the call.
struct OtherEngines {
  explicit OtherEngines(const Engines& engines) {
    for (Engine* engine : engines.value_or(std::vector<Engine*>())) {
      require(engine != nullptr, "other_engines must not have None");
      handles.push_back(uses.emplace_back(*engine).get());
    }
  }

  std::deque<Engine::Use> uses;
  std::vector<sw_engine*> handles;
};

struct Checkpoint : Handle<sw_checkpoint> {};

int stop_if_interrupted(void* /*context*/, uint64_t /*done*/, uint64_t /*total*/) {
  return is_interrupted();
}

// Calls `use` with the options that a save and a snapshot share.
void with_save_options(const Blobs& blobs, const Blobs& rank_blobs, const Buffers& buffers,
                       const Engines& other_engines, bool skip_frozen,
                       const std::function<void(sw_save_options&)>& use) {
  std::vector<sw_blob> table;
  for (const Blobs* each : {&blobs, &rank_blobs}) {
    if (!*each) continue;
    for (const auto& [name, data] : **each) {
      table.push_back({.name = c_text(name),
                       .data = data.data(),
                       .bytes = data.size(),
                       .per_rank = each == &rank_blobs,
                       .reserved = 0});
    }
  }
  std::vector<Buffer> arrays;
  std::vector<sw_param> described;
  for (size_t i = 0; buffers && i < buffers->size(); ++i) {
    const Param& buffer = (*buffers)[i];
    require(buffer.data.has_value(), "a buffer to save needs data");
    arrays.emplace_back(*buffer.data, c_text(buffer.name), Access::kRead).on({});
    described.push_back(buffer.to_c(arrays.back().data));
  }
  const OtherEngines others(other_engines);
  sw_save_options options = SW_SAVE_OPTIONS_INIT;
  options.blobs = table.data();
  options.blob_count = table.size();
  options.buffers = described.data();
  options.buffer_count = described.size();
  options.other_engines = others.handles.data();
  options.other_engine_count = others.handles.size();
  options.skip_frozen = skip_frozen;
  use(options);
}

void save(Engine& engine, const Path& path, const Blobs& blobs, const Blobs& rank_blobs,
          const Buffers& buffers, std::optional<size_t> keep_last, bool background,
          const Engines& other_engines, bool skip_frozen, const AnyStream& stream) {
  require(keep_last != size_t{0}, "keep_last must be at least 1, or None");
  with_save_options(blobs, rank_blobs, buffers, other_engines, skip_frozen, [&](auto& options) {
    options.keep_last = keep_last.value_or(0);
    options.background = background;
    engine.call(sw_checkpoint_save, c_text(path.native()), &options, engine.raw_stream(stream));
  });
}

bool snapshot(Engine& engine, const std::optional<Path>& folder, const Blobs& blobs,
              const Blobs& rank_blobs, const Buffers& buffers, const Engines& other_engines,
              bool skip_frozen, const AnyStream& stream) {
  int is_held = 0;
  with_save_options(blobs, rank_blobs, buffers, other_engines, skip_frozen, [&](auto& options) {
    engine.call(sw_snapshot, folder ? c_text(folder->native()) : nullptr, &options, &is_held,
                engine.raw_stream(stream));
  });
  return is_held != 0;
}

std::pair<std::optional<nb::str>, nb::str> find_resumable(Communicator& comm, const Path& folder) {
  sw_bytes* path = nullptr;
  sw_bytes* warnings = nullptr;
  comm.call(sw_resume_find, c_text(folder.native()), &path, &warnings);
  std::optional<nb::str> found;
  if (path != nullptr)
    found = nb::steal<nb::str>(PyUnicode_DecodeFSDefault(to_bytes(path).c_str()));
  return {found, to_text(to_bytes(warnings).c_str())};
}

bool should_stop(Communicator& comm) {
  int result = 0;
  comm.call(sw_should_stop, &result);
  return result != 0;
}

bool wait_for_save(Engine& engine, std::optional<double> timeout) {
  return wait_in_slices(timeout,
                        [&](double seconds) { return engine.call(sw_checkpoint_wait, seconds); });
}

uint64_t frozen_checksum(Engine& engine, const AnyStream& stream) {
  uint64_t checksum = 0;
  engine.call(sw_checkpoint_frozen_checksum, &checksum, engine.raw_stream(stream));
  return checksum;
}

nb::str load(Engine& engine, const Path& path, bool strict, bool weights_only, bool verify_first,
             const Names& skip, bool dry_run, const Engines& other_engines, const Renames& renames,
             const AnyStream& stream) {
  std::vector<sw_rename> pairs;
  if (renames) {
    for (const auto& [name, stored] : *renames)
      pairs.push_back({.name = c_text(name), .stored_name = c_text(stored)});
  }
  std::vector<const char*> skipped;
  for (size_t i = 0; skip && i < skip->size(); ++i) skipped.push_back(c_text((*skip)[i]));
  const OtherEngines others(other_engines);
  const sw_load_options options{.struct_size = sizeof options,
                                .strict = strict,
                                .weights_only = weights_only,
                                .verify_first = verify_first,
                                .reserved = 0,
                                .skip = skipped.data(),
                                .skip_count = skipped.size(),
                                .dry_run = dry_run,
                                .other_engines = others.handles.data(),
                                .other_engine_count = others.handles.size(),
                                .renames = pairs.data(),
                                .rename_count = pairs.size(),
                                .rename_stride = sizeof(sw_rename)};
  sw_bytes* left_out = nullptr;
  engine.call(sw_checkpoint_load, c_text(path.native()), &options, &left_out,
              engine.raw_stream(stream));
  return to_text(to_bytes(left_out).c_str());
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

void Engine::close() {
  if (is_open()) wait_for_save(*this, std::nullopt);
  scope.reset();
  Handle::close();
}

void bind_checkpoint(nb::module_& module, nb::class_<Engine>& engine) {
  const auto none = nb::none();
  engine
      .def(
          "save", save, "path"_a, nb::kw_only(), "blobs"_a = none, "rank_blobs"_a = none,
          "buffers"_a = none, "keep_last"_a = none, "background"_a = false,
          "other_engines"_a = none, "skip_frozen"_a = false, "stream"_a = none,
          "Saves to a folder that all ranks share. Collective.\n\nArgs:\n"
          "    blobs: Named bytes, of which rank 0's are saved.\n"
          "    rank_blobs: Named bytes, of which each rank's are saved.\n"
          "    buffers: Arrays on the host that no engine knows. Rank 0's are saved.\n"
          "    other_engines: More engines to save in the same checkpoint.\n"
          "    skip_frozen: Saves only a checksum of the frozen parameters, which a load compares.")
      .def("snapshot", snapshot, "folder"_a.none(), nb::kw_only(), "blobs"_a = none,
           "rank_blobs"_a = none, "buffers"_a = none, "other_engines"_a = none,
           "skip_frozen"_a = false, "stream"_a = none,
           "Copies a checkpoint to the launcher's memory, and returns whether that holds it.\n"
           "`folder` is the one that the job resumes from, and the rest is as for `save`. "
           "Collective.")
      .def("frozen_checksum", frozen_checksum, nb::kw_only(), "stream"_a = none,
           "A checksum of the frozen parameters, the same for any ranks and stage. Collective.")
      .def("wait_for_save", wait_for_save, "timeout"_a = none,
           "Whether the save in the background is done. Raises its failure.")
      .def("load", load, "path"_a, nb::kw_only(), "strict"_a = true, "weights_only"_a = false,
           "verify_first"_a = true, "skip"_a = none, "dry_run"_a = false, "other_engines"_a = none,
           "renames"_a = none, "stream"_a = none,
           "Loads a checkpoint or ordinary weights, and says what it left out. Collective.\n\n"
           "Args:\n    other_engines: More engines to load, each with the parameters that it has.\n"
           "    renames: The stored name of each parameter that is stored under another.");

  nb::class_<Checkpoint> type(module, "Checkpoint",
                              "A checkpoint's folder, or safetensors weights. It needs no ranks.");
  type.def("__init__", open, "path"_a)
      .def_prop_ro(
          "ranks", [](Checkpoint& c) { return sw_checkpoint_ranks(c.shared().get()); },
          "How many ranks saved it; 0 for ordinary weights.")
      .def_prop_ro("params", params_of)
      .def("read", read, "name"_a, "values"_a,
           "Fills an array on the host with the bytes of a parameter, in its own type.")
      .def("blob", blob, "name"_a, "rank"_a = none)
      .def(
          "describe",
          [](Checkpoint& c, bool as_json) {
            const char* text = nullptr;
            c.call(sw_checkpoint_describe, as_json, &text);
            return to_text(text);
          },
          nb::kw_only(), "as_json"_a = false)
      .def(
          "verify",
          [](Checkpoint& c) { c.call(sw_checkpoint_verify, stop_if_interrupted, nullptr); },
          "Reads everything, and raises FileError at the first damage.")
      .def("consolidate", consolidate, "out"_a, nb::kw_only(), "dtype"_a = "stored",
           "with_optimizer"_a = false, "max_file_bytes"_a = none,
           "Writes whole tensors to a safetensors file, or with `max_file_bytes` to a folder.\n"
           "`dtype` is stored, own, float32, bfloat16 or float16.");
  closable(type, "Closes its files.");
  module.def(
      "find_resumable", find_resumable, "comm"_a, "folder"_a,
      "The path of the latest whole snapshot or checkpoint for a folder, or None on a first\n"
      "start, and on rank 0 a line for each state that was passed over. Collective.");
  module.def(
      "should_stop", should_stop, "comm"_a,
      "Whether any rank has got SIGTERM, SIGUSR1 or SIGUSR2 since the first call. Collective.");
  module.def("latest_checkpoint", latest, "parent"_a,
             "The checkpoint that was saved last: that folder itself, or one in it.");
}

}  // namespace shardwise::python
