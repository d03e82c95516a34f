#include "checkpoint/index.hpp"

#include "checkpoint/json.hpp"

namespace shardwise::checkpoint {

std::string format_index(const Index& files, uint64_t total_bytes) {
  return Json{{"metadata", {{"total_size", total_bytes}}}, {"weight_map", files}}.dump(2) + "\n";
}

Index parse_index(std::string_view json) {
  return as_file_errors([&] {
    auto files = parse_tree(json).at("weight_map").get<Index>();
    for (const auto& [tensor, file] : files) {
      require_file(file.find_first_of(std::string_view("/\0", 2)) == file.npos &&
                       file.ends_with(".safetensors"),
                   in_quotes(file), " is not the name of a safetensors file beside the index");
    }
    return files;
  });
}

}  // namespace shardwise::checkpoint
