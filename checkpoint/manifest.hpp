// The manifest says what a checkpoint holds, and in which files. docs/checkpoint-format.md
// describes its JSON.
#pragma once

#include "checkpoint/tensor_file.hpp"
#include "sharding/config.hpp"

namespace shardwise::checkpoint {

constexpr int kFormatVersion = 1;
// The type in which that format stores all tensors of a trained parameter.
constexpr Dtype kStateDtype = Dtype::kF32;

// The run of a parameter that one file has: the next `count` elements of each of its tensors,
// counted as by Param::count.
struct StoredPiece {
  size_t file;
  size_t count;
};

struct StoredGroup {
  Optimizer optimizer;
  // The loss scale of the group's engine, unless that is the checkpoint's first engine.
  std::optional<Scaler::Progress> scaler = {};
};

// A parameter or a buffer in a checkpoint.
struct StoredParam {
  std::string name;
  // The model's type.
  const ElementType* type = nullptr;
  std::vector<int64_t> shape;
  Role role = Role::kTrained;
  // The earlier parameter that has its values. With a tie, the fields below mean nothing.
  std::optional<size_t> tie = {};
  size_t group = 0;
  int64_t step = 0;
  // The names of its tensors besides the weights.
  std::vector<std::string> states = {};
  // In the order of the elements.
  std::vector<StoredPiece> pieces = {};

  // The number of elements of the type's carrier, as Param::count.
  size_t count() const { return byte_count(*type, shape) / size_of(type->carrier); }
  // Spells the type and the shape, as "F32[2, 3]".
  std::string describe() const;
};

struct Manifest {
  // Tells this save's files from any other's.
  std::string generation;
  // Microseconds since 1970.
  int64_t time = 0;
  // The size and checksum of each rank's file.
  std::vector<FileChecksum> files;
  std::vector<StoredParam> params;
  std::vector<StoredGroup> groups;
  // The loss scale of the first engine.
  std::optional<Scaler::Progress> scaler;
  // The ids of the checkpoints that a training which resumes from this one may rotate away.
  std::vector<uint64_t> rotation;
  // If frozen parameters were left out, their checksum. See frozen.hpp.
  std::optional<uint64_t> frozen_checksum;

  // Adds the parameters, groups and files of one more engine, and gives its groups its loss scale.
  void append(Manifest other);
  // Takes the frozen parameters out of `params`.
  void remove_frozen();
  void require_unique_names() const;
  // A number above 0 that grows with each step of the training.
  uint64_t progress() const;
};

std::string format_manifest(const Manifest& manifest);
// Returns a bound on the size of the JSON that holds for any step counts, settings and checksums.
size_t max_json_bytes(const Manifest& manifest);
// Throws kFile for anything that is not valid.
Manifest parse_manifest(std::string_view json);

// Spells groups as JSON.
std::string format_groups(const std::vector<StoredGroup>& groups);
const char* name_of(Role role);

}  // namespace shardwise::checkpoint
