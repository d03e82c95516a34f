// Parses and formats the header of a safetensors file: its length in 8 bytes, then JSON that says
// where each tensor lies in the data that follows.
#pragma once

#include <map>
#include <vector>

#include "core/buffer.hpp"

namespace shardwise::checkpoint {

// The format's own limit, which we keep for all JSON.
constexpr uint64_t kMaxJsonBytes = 100'000'000;

// Returns the type that has this name in files.
const ElementType& type_named(std::string_view name);
// Returns the type as which a shard file holds `type`. A shard cuts tensors anywhere, so it holds
// packed types, and those that safetensors lacks, as U8.
const ElementType& type_in_shard(const ElementType& type);

// The size of a tensor. Both throw for a shape past the limits.
size_t element_count(const std::vector<int64_t>& shape);
size_t byte_count(const ElementType& type, const std::vector<int64_t>& shape);

// One tensor in a header.
struct TensorInfo {
  std::string name;
  const ElementType* type = nullptr;
  std::vector<int64_t> shape;
  // In bytes, from the start of the data.
  uint64_t begin = 0;
  uint64_t end = 0;

  uint64_t bytes() const { return end - begin; }
};

using Metadata = std::map<std::string, std::string>;

// Returns the tensors in the order of their data, which they must cover exactly.
std::vector<TensorInfo> parse_header(std::string_view json, uint64_t data_bytes);

// Lays the tensors out in their order, and returns all that comes before the data.
std::string format_header(const std::vector<const TensorInfo*>& tensors, const Metadata& metadata);

// Spells text as a JSON string.
std::string in_quotes(const std::string& text);

}  // namespace shardwise::checkpoint
