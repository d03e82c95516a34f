// What a checkpoint holds, and in which files. docs/checkpoint-format.md describes the JSON.
#pragma once

#include "checkpoint/tensor_file.hpp"
#include "sharding/config.hpp"

namespace shardwise::checkpoint {

constexpr int kFormatVersion = 1;

// The next `count` elements of a parameter, as Param::count has them, in each of its tensors.
struct Piece {
  size_t file;
  size_t count;
};

struct StoredParam {
  std::string name;
  // The model's type.
  const ElementType* type = nullptr;
  std::vector<int64_t> shape;
  Role role = Role::kTrained;
  // A tied parameter has nothing more.
  std::optional<size_t> tie = {};
  size_t group = 0;
  int64_t step = 0;
  // Its fp32 tensors besides the weights.
  std::vector<std::string> states = {};
  std::vector<Piece> pieces = {};

  // As Param::count.
  size_t count() const { return byte_count(*type, shape) / size_of(type->carrier); }
  // As "F32[2, 3]".
  std::string describe() const;
};

struct Manifest {
  // Tells this save's files from any other's.
  std::string generation;
  // Microseconds since 1970.
  int64_t time = 0;
  // For each rank's file.
  std::vector<FileChecksum> seals;
  std::vector<StoredParam> params;
  std::vector<Optimizer> groups;
  std::optional<Scaler::Progress> scaler;
  // The marks of the checkpoints that a training which resumes from this one may rotate away.
  std::vector<uint64_t> rotation;
};

std::string format_manifest(const Manifest& manifest);
// Throws kFile for anything that is not valid.
Manifest parse_manifest(std::string_view json);

// As JSON.
std::string format_groups(const std::vector<Optimizer>& groups);
const char* name_of(Role role);

}  // namespace shardwise::checkpoint
