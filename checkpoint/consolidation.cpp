#include "checkpoint/consolidation.hpp"

#include <fnmatch.h>

#include <cstring>

namespace shardwise::checkpoint {
namespace {

namespace fs = std::filesystem;

constexpr const char* kStep = "step";
constexpr size_t kMaxFiles = 512;

struct Output {
  std::vector<Entry> entries;
  // For each entry: an owner, and which of its tensors.
  std::vector<std::pair<const StoredParam*, const char*>> sources;
  uint64_t bytes = 0;
};

const ElementType& weights_type(const Archive& archive, const StoredParam& param,
                                const Consolidation& how) {
  if (!param.type->is_trainable() || param.role == Role::kBuffer) return *param.type;
  return how.casts_to_own ? *param.type
         : how.dtype      ? element_type(*how.dtype)
                          : archive.stored_type(param);
}

// A complex type that safetensors lacks becomes a last dimension of two floats.
Entry weights_entry(const Archive& archive, const StoredParam& param, const Consolidation& how) {
  Entry entry{param.name, &weights_type(archive, param, how), param.shape};
  if (entry.type->is_in_safetensors) return entry;
  entry.type = &element_type(entry.type->bits == 128 ? Dtype::kF64 : Dtype::kF16);
  entry.shape.push_back(2);
  return entry;
}

// No tensor is split between files. A tied one is written under each name, so that any reader finds
// it.
std::vector<Output> plan_files(const Archive& archive, const Consolidation& how) {
  std::vector<Output> files(1);
  size_t most = 0;
  for (const StoredParam& p : archive.manifest().params)
    most += how.with_optimizer ? 2 + p.states.size() : 1;
  files[0].entries.reserve(most);
  files[0].sources.reserve(most);
  const auto add = [&](Entry entry, const StoredParam& owner, const char* tensor) {
    const uint64_t bytes = byte_count(*entry.type, entry.shape);
    if (how.max_file_bytes > 0 && files.back().bytes > 0 &&
        files.back().bytes + bytes > how.max_file_bytes) {
      files.emplace_back();
    }
    files.back().entries.push_back(std::move(entry));
    files.back().sources.emplace_back(&owner, tensor);
    files.back().bytes = plus(files.back().bytes, bytes);
  };
  for (const StoredParam& p : archive.manifest().params) {
    add(weights_entry(archive, p, how), archive.owner(p), kWeights);
  }
  for (const StoredParam& p : archive.manifest().params) {
    if (!how.with_optimizer || p.tie || p.role != Role::kTrained) continue;
    for (const std::string& state : p.states) {
      add({tensor_key(state, p.name), &element_type(Dtype::kF32), p.shape}, p, state.c_str());
    }
    add({tensor_key(kStep, p.name), &element_type(Dtype::kI64), {}}, p, nullptr);
  }
  return files;
}

std::string part_name(size_t index, size_t count) {
  return cat("model-", five_digits(index + 1), "-of-", five_digits(count), ".safetensors");
}

Index index_of(const std::vector<Output>& files) {
  Index index;
  for (size_t i = 0; i < files.size(); ++i) {
    for (const Entry& entry : files[i].entries) index[entry.name] = part_name(i, files.size());
  }
  return index;
}

// Those of an earlier model would confuse a reader that takes every file.
void remove_other_parts(const Path& folder, size_t count) {
  const std::string own_ending = part_name(0, count).substr(sizeof "model-00001" - 1);
  std::error_code ignored;
  for (const Path& path : contents(folder, ignored)) {
    const std::string name = path.filename();
    const bool is_part = fnmatch("model-[0-9]*-of-[0-9]*[0-9].safetensors", name.c_str(), 0) == 0;
    if (is_part && !name.ends_with(own_ending)) unlink(path.c_str());
  }
}

void check_destination(const Path& out, bool is_folder, size_t files) {
  std::error_code ignored;
  require(!is_own_name(out.filename()), out.native(), " is the name of a checkpoint's own file");
  require(files <= kMaxFiles, "files of that size would be ", files, ", and the limit is ",
          kMaxFiles);
  if (is_folder) {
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

void consolidate(Archive& archive, const Path& out, const Consolidation& how) {
  check_is_local(out);
  require(!how.with_optimizer || archive.is_checkpoint(), archive.path().native(),
          " has weights only, and no optimizer state");
  // A shard that is missing or cut is found before anything is written.
  for (size_t index = 0; index < archive.file_count(); ++index) archive.file(index);
  const std::vector<Output> files = plan_files(archive, how);
  const bool is_folder = how.max_file_bytes > 0;
  check_destination(out, is_folder, files.size());
  const Path folder = is_folder ? out : parent_of(out);
  make_folder(folder);

  Metadata metadata = {{"format", "pt"}};
  if (how.with_optimizer) metadata["groups"] = format_groups(archive.manifest().groups);
  uint64_t total = 0;
  for (const Output& file : files) total += file.bytes;
  uint64_t done = 0;
  std::vector<std::byte> buffer;
  std::vector<Provisional> drafts;
  const auto new_draft = [&] {
    return File::create(
        drafts.emplace_back(folder / cat("consolidating-", random_tag(), ".partial")).path());
  };
  for (const Output& file : files) {
    write_tensors(new_draft(), file.entries, metadata, false,
                  [&](size_t index, uint64_t offset, size_t bytes) {
                    const auto [param, tensor] = file.sources[index];
                    const Dtype dtype =
                        param->type->is_arithmetic ? file.entries[index].type->carrier : Dtype::kU8;
                    buffer.resize(std::max(buffer.size(), bytes));
                    if (tensor == nullptr) {
                      std::memcpy(buffer.data(), &param->step, sizeof param->step);
                    } else {
                      archive.read_as(*param, tensor, offset / size_of(dtype),
                                      {buffer.data(), bytes / size_of(dtype), dtype});
                    }
                    how.progress(done += bytes, total);
                    return buffer.data();
                  });
  }

  if (is_folder) {
    const std::string text = format_index(index_of(files), total);
    File index = new_draft();
    index.append(std::as_bytes(std::span(text)));
    index.finish();
    // An old index must not lead to a mixture of old and new files.
    unlink((out / kIndexName).c_str());
    for (size_t i = 0; i < files.size(); ++i) drafts[i].rename_to(out / part_name(i, files.size()));
  }
  drafts.back().rename_to(is_folder ? out / kIndexName : out);
  if (is_folder) remove_other_parts(out, files.size());
  sync_folder(folder);
}

}  // namespace shardwise::checkpoint
