#pragma once

#include <dirent.h>

#include <cerrno>
#include <memory>
#include <string>
#include <system_error>
#include <vector>

namespace shardwise {

// The names in a folder. libstdc++'s directory_iterator ends the process if memory runs out.
inline std::vector<std::string> names_in(const char* folder, std::error_code& error) {
  std::vector<std::string> names;
  const std::unique_ptr<DIR, int (*)(DIR*)> listing(opendir(folder), closedir);
  while (const dirent* entry = listing ? (errno = 0, readdir(listing.get())) : nullptr) {
    const std::string_view name = entry->d_name;
    if (name != "." && name != "..") names.emplace_back(name);
  }
  error.assign(errno, std::generic_category());
  return names;
}

}  // namespace shardwise
