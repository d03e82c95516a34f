#include "checkpoint/legacy_set.hpp"

#include <fnmatch.h>

#include "checkpoint/json.hpp"

namespace shardwise::checkpoint {

bool is_set_member(const Path& path) {
  constexpr const char* kPattern = "optimizer-[0-9]*-????????????????????????????????";
  return fnmatch(kPattern, path.filename().c_str(), 0) == 0;
}

std::vector<Path> read_set_members(const Path& folder) {
  const auto parse = +[](std::string_view text) {
    return as_file_errors(
        [&] { return parse_tree(text).at("folders").get<std::vector<std::string>>(); });
  };
  std::vector<Path> members;
  for (const std::string& name : parse_file(folder / kSetListName, File::Links::kRefuse, parse)) {
    members.push_back(folder / Path(name).filename());
  }
  require_file(!members.empty(), (folder / kSetListName).native(), ": it lists no folders");
  return members;
}

void remove_legacy_set(const Path& folder) {
  for (const Path& member : list_folder(folder)) {
    if (!is_set_member(member) || std::filesystem::is_symlink(member)) continue;
    // Without a member folder, a file with the list's name would be the user's own.
    unlink((folder / kSetListName).c_str());
    remove_files(member, is_reserved_name);
    rmdir(member.c_str());
  }
}

}  // namespace shardwise::checkpoint
