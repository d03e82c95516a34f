// Reads and replaces the folders that the PyTorch layer used to save for several optimizers.
//
// Such a *set* has a whole checkpoint for each optimizer, each in a *member* folder, and the file
// optimizers.json, which lists the members. Nothing writes sets any more, and a manifest beside
// a set hides it.
#pragma once

#include "checkpoint/folder.hpp"

namespace shardwise::checkpoint {

constexpr const char* kSetListName = "optimizers.json";

// Whether `path` has the name of a member folder.
bool is_set_member(const Path& path);
// Returns the names of the folders in the text of optimizers.json. Throws kFile if it is not valid.
std::vector<Path> parse_set_list(std::string_view json);
// Returns the member folders of a set, in the order of the optimizers.
std::vector<Path> read_set_members(const Path& folder);
// Removes the set in `folder`, if there is one, once a checkpoint has been committed there.
void remove_legacy_set(const Path& folder);

}  // namespace shardwise::checkpoint
