#include "checkpoint/consolidation.hpp"

#include <fnmatch.h>

#include <cstring>

#include "sharding/state_table.hpp"

namespace shardwise::checkpoint {
namespace {

namespace fs = std::filesystem;

constexpr const char* kStep = "step";
constexpr size_t kMaxFiles = 512;

struct OutputFile {
  std::vector<TensorInfo> tensors;
  // For each tensor, an owner and the name of its stored tensor, which is null for the step count.
  std::vector<std::pair<const StoredParam*, const char*>> sources;
  uint64_t bytes = 0;
};

const ElementType& weights_type(const Archive& archive, const StoredParam& param,
                                const ConsolidateOptions& options) {
  if (!param.type->is_trainable() || param.role == Role::kBuffer) return *param.type;
  if (options.casts_to_own) return *param.type;
  return options.dtype ? element_type(*options.dtype) : archive.stored_type(param);
}

// Describes a parameter's weights in the output. A complex type that safetensors lacks becomes a
// last dimension of two floats.
TensorInfo weights_info(const Archive& archive, const StoredParam& param,
                        const ConsolidateOptions& options) {
  TensorInfo info{
      .name = param.name, .type = &weights_type(archive, param, options), .shape = param.shape};
  if (info.type->is_in_safetensors) return info;
  info.type = &element_type(info.type->bits == 128 ? Dtype::kF64 : Dtype::kF16);
  info.shape.push_back(2);
  return info;
}

// Assigns the tensors to output files. No tensor is split between files. A tied one is written
// under each name, so that any reader finds it.
std::vector<OutputFile> plan_files(const Archive& archive, const ConsolidateOptions& options) {
  std::vector<OutputFile> files(1);
  size_t most = 0;
  for (const StoredParam& p : archive.manifest().params)
    most += options.with_optimizer ? 2 + p.states.size() : 1;
  files[0].tensors.reserve(most);
  files[0].sources.reserve(most);
  const auto add = [&](TensorInfo info, const StoredParam& owner, const char* tensor) {
    const uint64_t bytes = byte_count(*info.type, info.shape);
    if (options.max_file_bytes > 0 && files.back().bytes > 0 &&
        files.back().bytes + bytes > options.max_file_bytes) {
      files.emplace_back();
    }
    files.back().tensors.push_back(std::move(info));
    files.back().sources.emplace_back(&owner, tensor);
    files.back().bytes = plus(files.back().bytes, bytes);
  };
  for (const StoredParam& p : archive.manifest().params) {
    add(weights_info(archive, p, options), archive.owner(p), kWeights);
  }
  for (const StoredParam& p : archive.manifest().params) {
    if (!options.with_optimizer || p.tie || p.role != Role::kTrained) continue;
    const ElementType* type = &element_type(kStateDtype);
    for (const std::string& state : p.states) {
      if (state == tensor::kSentWeights) continue;
      add({.name = tensor_key(state, p.name), .type = type, .shape = p.shape}, p, state.c_str());
    }
    add({.name = tensor_key(kStep, p.name), .type = &element_type(Dtype::kI64), .shape = {}}, p,
        nullptr);
  }
  return files;
}

std::string model_file_name(size_t index, size_t count) {
  return cat("model-", five_digits(index + 1), "-of-", five_digits(count), ".safetensors");
}

Index index_of(const std::vector<OutputFile>& files) {
  Index index;
  for (size_t i = 0; i < files.size(); ++i) {
    for (const TensorInfo& info : files[i].tensors)
      index[info.name] = model_file_name(i, files.size());
  }
  return index;
}

// Removes the files of an earlier model, which would confuse a reader that takes every file.
void remove_other_model_files(const Path& folder, size_t count) {
  const std::string own_ending = model_file_name(0, count).substr(sizeof "model-00001" - 1);
  remove_files(folder, [&](const std::string& name) {
    const bool is_model = fnmatch("model-[0-9]*-of-[0-9]*[0-9].safetensors", name.c_str(), 0) == 0;
    return is_model && !name.ends_with(own_ending);
  });
}

void check_destination(const Path& out, bool to_folder, size_t files) {
  std::error_code ignored;
  require(!is_reserved_name(out.filename()), out.native(),
          " is the name of a checkpoint's own file");
  require(files <= kMaxFiles, "files of that size would be ", files, ", and the limit is ",
          kMaxFiles);
  if (to_folder) {
    require(!fs::exists(out / kModelName, ignored), (out / kModelName).native(),
            " exists, and readers would take it in place of the new files: remove it first");
  } else {
    require(out.has_filename() && !fs::is_directory(out, ignored), out.native(),
            " is a folder: name a file, or set a limit on the size of a file to get several");
    // Renaming over a device or a pipe would replace it.
    require(!fs::exists(out, ignored) || fs::is_regular_file(out, ignored), out.native(),
            " is not a regular file");
  }
}

}  // namespace

void consolidate(Archive& archive, const Path& out, const ConsolidateOptions& options) {
  check_is_local(out);
  require(!options.with_optimizer || archive.is_checkpoint(), archive.path().native(),
          " has weights only, and no optimizer state");
  // A shard that is missing or cut is found before anything is written.
  for (size_t index = 0; index < archive.file_count(); ++index) archive.file(index);
  const std::vector<OutputFile> files = plan_files(archive, options);
  const bool to_folder = options.max_file_bytes > 0;
  check_destination(out, to_folder, files.size());
  const Path folder = to_folder ? out : parent_of(out);
  make_folder(folder);

  Metadata metadata = {{"format", "pt"}};
  if (options.with_optimizer) metadata["groups"] = format_groups(archive.manifest().groups);
  uint64_t total = 0;
  for (const OutputFile& file : files) total += file.bytes;
  uint64_t done = 0;
  std::vector<std::byte> buffer;
  std::vector<TemporaryFile> temporaries;
  const auto new_temporary = [&] {
    return File::create(
        temporaries.emplace_back(folder / cat("consolidating-", random_tag(), ".partial")).path());
  };
  for (const OutputFile& file : files) {
    const auto source = [&](size_t index, uint64_t offset, size_t bytes) {
      const auto [param, tensor] = file.sources[index];
      const Dtype dtype =
          param->type->is_arithmetic ? file.tensors[index].type->carrier : Dtype::kU8;
      buffer.resize(std::max(buffer.size(), bytes));
      if (tensor == nullptr) {
        std::memcpy(buffer.data(), &param->step, sizeof param->step);
      } else {
        archive.read_as(*param, tensor, offset / size_of(dtype),
                        {buffer.data(), bytes / size_of(dtype), dtype});
      }
      done += bytes;
      options.progress(done, total);
      return buffer.data();
    };
    write_tensors(new_temporary(), file.tensors, metadata, Checksums::kWithout, source);
  }

  if (to_folder) {
    const std::string text = format_index(index_of(files), total);
    File index = new_temporary();
    index.append(std::as_bytes(std::span(text)));
    index.finish();
    // An old index must not lead to a mixture of old and new files.
    unlink((out / kIndexName).c_str());
    for (size_t i = 0; i < files.size(); ++i) {
      rename_file(temporaries[i].path(), out / model_file_name(i, files.size()));
    }
  }
  rename_file(temporaries.back().path(), to_folder ? out / kIndexName : out);
  if (to_folder) remove_other_model_files(out, files.size());
  sync_folder(folder);
}

}  // namespace shardwise::checkpoint
