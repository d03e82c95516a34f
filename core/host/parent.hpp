// Finds a process's parent.
#pragma once

#include <sys/types.h>

#include <filesystem>
#include <fstream>

namespace shardwise {

// `process` is a folder of /proc. Returns 0 if it has no parent, or has ended.
inline pid_t parent_of(const std::filesystem::path& process) {
  std::ifstream status(process / "status");
  pid_t parent = 0;
  for (std::string word; status >> word;) {
    if (word == "PPid:" && status >> parent) break;
  }
  return parent;
}

}  // namespace shardwise
