// The saves, snapshots and loads of shardwise.Engine.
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

}  // namespace

void Engine::close() {
  if (is_open()) wait_for_save(*this, std::nullopt);
  scope.reset();
  Handle::close();
}

void bind_saving(nb::module_& module, nb::class_<Engine>& type) {
  const auto none = nb::none();
  const auto stream = "stream"_a = none;
  type.def("save", save, "path"_a, nb::kw_only(), "blobs"_a = none, "rank_blobs"_a = none,
           "buffers"_a = none, "keep_last"_a = none, "background"_a = false,
           "other_engines"_a = none, "skip_frozen"_a = false, stream, R"(
Saves the weights and the optimizer's state and settings as a checkpoint. Every rank must call it.

Whenever a save stops, the folder holds the whole of either the old checkpoint or the new one.

Args:
    path: The checkpoint's folder, on a file system that all ranks share.
    blobs: Bytes of your own to store, by name. Rank 0's are stored.
    rank_blobs: Bytes of your own to store, by name. Each rank's are stored.
    buffers: Tensors that no engine knows, with their `data` on the host. Rank 0's are stored.
    keep_last: Keeps only this many of the checkpoints beside `path` that this training has saved
        with `keep_last`. By default nothing is removed.
    background: Returns once the state is copied to host memory. `wait_for_save` gives the outcome.
    other_engines: More engines to store with this one. They have the same ranks and device, and no
        parameter's name is in two of them.
    skip_frozen: Stores only a checksum of the frozen parameters. An engine that loads the result
        must already have the same ones.
    stream: The stream that orders the work.)");
  type.def("wait_for_save", wait_for_save, "timeout"_a = none, R"(
Waits for the save in the background, if there is one, and raises its failure.

Args:
    timeout: The most seconds to wait. 0 only polls. By default it waits until the save ends.

Returns:
    Whether the save is done.)");
  type.def("snapshot", snapshot, "folder"_a.none(), nb::kw_only(), "blobs"_a = none,
           "rank_blobs"_a = none, "buffers"_a = none, "other_engines"_a = none,
           "skip_frozen"_a = false, stream, R"(
Copies a checkpoint to the launcher's memory, where it outlives the ranks. Every rank must call it.

After a restart, `find_resumable` finds it.

Args:
    folder: The folder that the job resumes from. If the job ends unfinished, the launcher writes
        the latest snapshot there. With None the snapshot lasts only as long as the launcher.
    blobs: Bytes of your own to store, by name. Rank 0's are stored.
    rank_blobs: Bytes of your own to store, by name. Each rank's are stored.
    buffers: Tensors that no engine knows, with their `data` on the host. Rank 0's are stored.
    other_engines: More engines to store with this one. They have the same ranks and device, and no
        parameter's name is in two of them.
    skip_frozen: Stores only a checksum of the frozen parameters. An engine that loads the result
        must already have the same ones.
    stream: The stream that orders the work.

Returns:
    Whether the launcher holds it. Only `shardwise run` and `spawn` hold snapshots.)");
  type.def("frozen_checksum", frozen_checksum, nb::kw_only(), stream, R"(
Computes a checksum of the frozen parameters' names, shapes and values. Every rank must call it.

Args:
    stream: The stream that orders the work.

Returns:
    A number that does not depend on the ranks, the stage or the device. It is 0 if no parameter is
    frozen.)");
  type.def("load", load, "path"_a, nb::kw_only(), "strict"_a = true, "weights_only"_a = false,
           "verify_first"_a = true, "skip"_a = none, "dry_run"_a = false, "other_engines"_a = none,
           "renames"_a = none, stream, R"(
Loads a checkpoint or ordinary weights, by the parameters' names. Every rank must call it.

The checkpoint may come from any number of ranks and any stage. The load casts floats and forgets
any gradients. One that is refused changes nothing.

Args:
    path: A checkpoint's folder, or anything else that `Checkpoint` opens.
    strict: With False, what is missing, extra or of another shape is left out and is no error.
    weights_only: Leaves the optimizer's state and settings and the loss scale as they are.
    verify_first: Reads the data twice, so that damage is found before anything changes.
    skip: Names that are neither loaded nor missed, such as those of a save's `buffers`.
    dry_run: Checks and reads everything, but changes nothing.
    other_engines: More engines to load, each of which takes the parameters that it has.
    renames: For each parameter that is stored under another name, that name.
    stream: The stream that orders the work.

Returns:
    A text that names what was left out. It is empty if nothing was.)");
  module.def("find_resumable", find_resumable, "comm"_a, "folder"_a, R"(
Finds the latest whole snapshot or checkpoint to resume from. Every rank must call it.

Args:
    comm: The ranks.
    folder: The folder that the job resumes from. The candidates are its snapshots, the checkpoints
        in it, and the folder itself.

Returns:
    The path for `Engine.load` or `Checkpoint`, or None on a first start, and a text that on rank 0
    has a line for each damaged state that was passed over. A snapshot's path names no file, and is
    valid until the next snapshot.

Raises:
    FileError: Everything that was found is damaged.)");
  module.def("should_stop", should_stop, "comm"_a, R"(
Tells whether the job has been asked to stop by a signal. Every rank must call it.

From the first call on, SIGTERM, SIGUSR1 and SIGUSR2 no longer end the process, so that it can save
first.

Args:
    comm: The ranks.

Returns:
    True on all ranks if any of them has got one of those signals.)");
  module.def("heartbeat", sw_heartbeat, R"(
Tells the launcher that this rank has not stalled.

A collective, a step, a snapshot or a forward pass of a sharded model does so too. Call this now and
then during long work that has none of those. It needs no other rank.)");
}

}  // namespace shardwise::python
