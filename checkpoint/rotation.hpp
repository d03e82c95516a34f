// Removes old checkpoints, but only those that a line of training can prove to be its own.
//
// A *mark* is a checksum of a checkpoint's generation and of its folder's name, so a copy under
// another name has another. The marks of what was saved under rotation go into every manifest, and
// pass to the engine that resumes from it.
#pragma once

#include "checkpoint/folder.hpp"

namespace shardwise::checkpoint {

class Rotation {
 public:
  const std::vector<uint64_t>& marks() const { return marks_; }
  void adopt(const std::vector<uint64_t>& marks);
  // For a save to `folder`, which exists.
  void add(const Path& folder, const std::string& generation, size_t keep_last);

  // Removes all but the latest `count` of our checkpoints beside `folder`.
  void keep_beside(const Path& folder, size_t count);

 private:
  void remove(const Path& folder, uint64_t mark);

  // Oldest first.
  std::vector<uint64_t> marks_;
};

// Removes what killed saves have left in the folders beside `folder`.
void remove_killed_saves(const Path& folder);

}  // namespace shardwise::checkpoint
