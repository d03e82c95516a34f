// Implements include/shardwise/checkpoint.h.
#include "api/checkpoint.hpp"

#include "api/config.hpp"
#include "checkpoint/consolidation.hpp"
#include "checkpoint/frozen.hpp"
#include "checkpoint/latest.hpp"

using namespace shardwise;
using namespace shardwise::checkpoint;

namespace {

Path to_path(const char* path, const char* name) {
  require(path != nullptr && *path != '\0', name, " is NULL or empty");
  return path;
}

// Reads `other_engines` of save or load options, and waits for those engines' own saves.
template <class Options>
std::vector<StateCalls*> other_engines_of(const Options& options, sw_engine& first) {
  const Mesh& mesh = first.state_calls().state().context.mesh;
  const auto to_engine = [&](sw_engine* other) {
    saver_of(other).wait();
    const Mesh& its = other->state_calls().state().context.mesh;
    require(its.rank() == mesh.rank() && its.all().size() == mesh.all().size() &&
                other->device() == first.device(),
            "it has other ranks or another device than the first engine");
    return &other->state_calls();
  };
  return read_array(options.other_engines, options.other_engine_count, sizeof(sw_engine*),
                    "other_engines", to_engine);
}

Blob to_blob(const sw_blob& blob) {
  require(blob.bytes <= kMaxBlobBytes, "its ", blob.bytes, " bytes are past the limit of 1 GiB");
  require(blob.data != nullptr || blob.bytes == 0, "its data is NULL");
  return {.name = to_name(blob.name, "its name"),
          .bytes = {static_cast<const std::byte*>(blob.data), blob.bytes},
          .per_rank = blob.per_rank != 0};
}

Naming naming_of(const sw_load_options& options) {
  const std::vector<std::string> skipped =
      read_array(options.skip, options.skip_count, sizeof *options.skip, "skip",
                 [](const char* name) { return to_name(name, "it"); });
  const auto to_pair = [](const sw_rename& rename) {
    return std::pair(to_name(rename.name, "its name"),
                     to_name(rename.stored_name, "its stored_name"));
  };
  Naming naming{.skipped = {skipped.begin(), skipped.end()}};
  for (const auto& pair : read_array(options.renames, options.rename_count, options.rename_stride,
                                     "renames", to_pair)) {
    require(naming.renamed.insert(pair).second, "renames has \"", pair.first, "\" twice");
  }
  return naming;
}

Progress to_progress(sw_progress progress, void* context) {
  return [=](uint64_t done, uint64_t total) {
    require_file(progress == nullptr || progress(context, done, total) == 0,
                 "stopped before the end");
  };
}

sw_param to_c_param(const Archive& archive, const StoredParam& param) {
  return {.name = param.name.c_str(),
          .dtype = to_c(*param.type),
          .ndim = static_cast<int32_t>(param.shape.size()),
          .shape = param.shape.data(),
          .data = nullptr,
          .group = archive.owner(param).group,
          .unit = 0,
          .tied_to = param.tie ? archive.owner(param).name.c_str() : nullptr,
          .role = static_cast<sw_role>(param.role),
          .reserved = 0};
}

}  // namespace

Path shardwise::to_folder(const char* path, const char* name) {
  Path folder = to_path(path, name);
  check_is_local(folder);
  return folder;
}

Saver& shardwise::saver_of(sw_engine* engine) {
  if (!deref(engine, "engine").origin.is_inherited()) return engine->saver;
  fail(Status::kOrder, "this engine belongs to the process that this one was forked from");
}

SaveRequest shardwise::to_save_request(sw_engine& engine, Path folder,
                                       const sw_save_options* options) {
  const sw_save_options o = with_defaults(options, SW_SAVE_OPTIONS_INIT, "options");
  return {.folder = std::move(folder),
          .other_engines = other_engines_of(o, engine),
          .blobs = read_array(o.blobs, o.blob_count, o.blob_stride, "blobs", to_blob),
          .buffers = read_array(o.buffers, o.buffer_count, o.buffer_stride, "buffers", to_param),
          .in_background = o.background != 0,
          .keep_last = o.keep_last,
          .skip_frozen = o.skip_frozen != 0};
}

std::string shardwise::load_checkpoint(sw_engine* engine, const char* call, const char* path,
                                       const sw_load_options* options, bool is_verified,
                                       Stream stream) {
  const auto make_request = [&] {
    const sw_load_options o = with_defaults(options, SW_LOAD_OPTIONS_INIT, "options");
    // One of the other engines may still be saving to the path.
    std::vector<StateCalls*> others = other_engines_of(o, *engine);
    return LoadRequest{.archive = std::make_unique<Archive>(to_path(path, "path")),
                       .other_engines = std::move(others),
                       .strict = o.strict != 0,
                       .weights_only = o.weights_only != 0,
                       .verify_first = o.verify_first != 0 && !is_verified,
                       .dry_run = o.dry_run != 0,
                       .naming = naming_of(o)};
  };
  saver_of(engine).wait();
  LoadResult loaded = load(engine->state_calls(), call, make_request, stream);
  engine->saver.continue_from(loaded);
  return std::move(loaded.differences);
}

sw_status sw_checkpoint_save(sw_engine* engine, const char* path, const sw_save_options* options,
                             sw_stream stream) {
  return guarded([&] {
    const auto make_request = [&] {
      return to_save_request(*engine, to_folder(path, "path"), options);
    };
    saver_of(engine).save(engine->state_calls(), make_request, {stream});
  });
}

sw_status sw_checkpoint_wait(sw_engine* engine, double seconds) {
  bool is_done = true;
  const sw_status status = guarded([&] {
    require(seconds >= 0, "seconds must be at least 0, but is ", seconds);
    is_done = saver_of(engine).is_done_within(seconds);
    if (is_done) engine->saver.take_outcome();
  });
  return is_done ? status : SW_PENDING;
}

sw_status sw_checkpoint_frozen_checksum(sw_engine* engine, uint64_t* checksum, sw_stream stream) {
  return guarded([&] {
    uint64_t& result = deref(checksum, "checksum");
    result = frozen_checksum(deref(engine, "engine").state_calls(), {stream});
  });
}

sw_status sw_checkpoint_load(sw_engine* engine, const char* path, const sw_load_options* options,
                             sw_bytes** left_out, sw_stream stream) {
  return guarded([&] {
    BytesResult result(left_out, "left_out");
    result.hand_over(load_checkpoint(engine, "sw_checkpoint_load", path, options, false, {stream}));
  });
}

sw_status sw_checkpoint_check_path(const char* path) {
  return guarded([&] { to_folder(path, "path"); });
}

sw_status sw_checkpoint_latest(const char* parent, sw_bytes** path) {
  return guarded([&] {
    sw_bytes*& result = cleared(path, "path");
    if (const auto latest = find_latest(to_folder(parent, "parent")))
      result = new sw_bytes{*latest};
  });
}

sw_status sw_checkpoint_open(const char* path, sw_checkpoint** checkpoint) {
  return guarded([&] {
    sw_checkpoint*& result = cleared(checkpoint, "checkpoint");
    result = new sw_checkpoint(to_path(path, "path"));
  });
}

void sw_checkpoint_destroy(sw_checkpoint* checkpoint) { delete checkpoint; }

int sw_checkpoint_ranks(const sw_checkpoint* checkpoint) {
  return checkpoint != nullptr ? static_cast<int>(checkpoint->ranks()) : 0;
}

sw_status sw_checkpoint_params(sw_checkpoint* checkpoint, const sw_param** params, size_t* count,
                               size_t* stride) {
  return guarded([&] {
    std::vector<sw_param>& all = deref(checkpoint, "checkpoint").params;
    const std::vector<StoredParam>& stored = checkpoint->manifest().params;
    while (all.size() < stored.size()) all.push_back(to_c_param(*checkpoint, stored[all.size()]));
    deref(params, "params") = all.data();
    deref(count, "count") = all.size();
    deref(stride, "stride") = sizeof(sw_param);
  });
}

sw_status sw_checkpoint_read(sw_checkpoint* checkpoint, const char* name, void* values,
                             size_t bytes) {
  return guarded([&] {
    require(values != nullptr || bytes == 0, "values is NULL");
    deref(checkpoint, "checkpoint")
        .read_whole(to_name(name, "name"), {static_cast<std::byte*>(values), bytes});
  });
}

sw_status sw_checkpoint_blob(sw_checkpoint* checkpoint, const char* name, int rank,
                             const void** data, size_t* bytes) {
  return guarded([&] {
    const void*& result = cleared(data, "data");
    deref(bytes, "bytes") = 0;
    require(rank >= SW_SHARED, "rank must be SW_SHARED or at least 0, but is ", rank);
    const std::pair key(to_name(name, "name"), rank);
    auto& blobs = deref(checkpoint, "checkpoint").blobs;
    if (!blobs.contains(key)) {
      auto found =
          checkpoint->blob(key.first, rank >= 0 ? std::optional<size_t>(rank) : std::nullopt);
      if (!found) return;
      blobs[key] = std::move(*found);
    }
    *bytes = blobs[key].size();
    result = *bytes > 0 ? static_cast<const void*>(blobs[key].data()) : "";
  });
}

sw_status sw_checkpoint_describe(sw_checkpoint* checkpoint, int as_json, const char** text) {
  return guarded([&] {
    const char*& result = cleared(text, "text");
    std::string& description = deref(checkpoint, "checkpoint").descriptions[as_json != 0 ? 1 : 0];
    if (description.empty()) description = describe(*checkpoint, as_json != 0);
    result = description.c_str();
  });
}

sw_status sw_checkpoint_verify(sw_checkpoint* checkpoint, sw_progress progress, void* context) {
  return guarded([&] { deref(checkpoint, "checkpoint").verify(to_progress(progress, context)); });
}

sw_status sw_checkpoint_consolidate(sw_checkpoint* checkpoint, const char* out,
                                    const sw_consolidate_options* options) {
  return guarded([&] {
    const sw_consolidate_options o = with_defaults(options, SW_CONSOLIDATE_OPTIONS_INIT, "options");
    ConsolidateOptions request{.casts_to_own = o.dtype == SW_OWN_DTYPE,
                               .with_optimizer = o.with_optimizer != 0,
                               .max_file_bytes = o.max_file_bytes,
                               .progress = to_progress(o.progress, o.progress_context)};
    if (o.dtype != SW_OWN_DTYPE && o.dtype != SW_STORED_DTYPE) {
      request.dtype = to_enum<Dtype, int32_t>(o.dtype, SW_U8, "dtype");
      require(is_trainable(*request.dtype), "weights can be cast only to f32, bf16 or f16");
    }
    consolidate(deref(checkpoint, "checkpoint"), to_path(out, "out"), request);
  });
}
