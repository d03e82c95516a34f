// Lists a folder.
#pragma once

#include <dirent.h>

#include <cerrno>
#include <memory>
#include <string>
#include <system_error>
#include <vector>

namespace shardwise {

// Returns the names in a folder. It does not use libstdc++'s directory_iterator, which ends the
// process if memory runs out.
inline std::vector<std::string> names_in(const char* folder, std::error_code& error) {
  std::vector<std::string> names;
  const std::unique_ptr<DIR, int (*)(DIR*)> listing(opendir(folder), closedir);
  while (listing) {
    errno = 0;  // Only errno tells the end of the folder from an error.
    const dirent* entry = readdir(listing.get());
    if (entry == nullptr) break;
    const std::string_view name = entry->d_name;
    if (name != "." && name != "..") names.emplace_back(name);
  }
  error.assign(errno, std::generic_category());
  return names;
}

}  // namespace shardwise
