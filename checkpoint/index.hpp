// Reads and writes Hugging Face's index of a model in several files.
#pragma once

#include <cstdint>
#include <map>
#include <string>

namespace shardwise::checkpoint {

constexpr const char* kIndexName = "model.safetensors.index.json";

// The file of each tensor.
using Index = std::map<std::string, std::string>;

std::string format_index(const Index& files, uint64_t total_bytes);
// Throws kFile for anything that is not valid.
Index parse_index(std::string_view json);

}  // namespace shardwise::checkpoint
