#include "checkpoint/legacy_set.hpp"

#include <fnmatch.h>

#include "checkpoint/json.hpp"

namespace shardwise::checkpoint {

bool is_set_member(const Path& path) {
  constexpr const char* kPattern = "optimizer-[0-9]*-????????????????????????????????";
  return fnmatch(kPattern, path.filename().c_str(), 0) == 0;
}

std::vector<Path> parse_set_list(std::string_view json) {
  const auto listed = as_file_errors(
      [&] { return parse_tree(json).at("folders").get<std::vector<std::string>>(); });
  require_file(!listed.empty(), "it lists no folders");
  std::vector<Path> names;
  names.reserve(listed.size());
  for (const std::string& each : listed) {
    require_file(each.find_first_of(std::string_view("/\0", 2)) == each.npos && is_set_member(each),
                 in_quotes(each), " is not the name of an optimizer's folder beside the list");
    names.emplace_back(each);
  }
  return names;
}

std::vector<Path> read_set_members(const Path& folder) {
  std::vector<Path> members =
      parse_file(folder / kSetListName, File::Links::kRefuse, parse_set_list);
  for (Path& member : members) member = folder / member;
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
