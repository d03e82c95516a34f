// Keeps other saves and rotations out of a checkpoint's folder.
#pragma once

#include "checkpoint/folder.hpp"

namespace shardwise::checkpoint {

// Holds a record lock on a file in the folder. Between machines, NFS, Lustre and GPFS honour that
// kind, and no lock on a folder itself.
class FolderLock {
 public:
  // Throws if the folder is locked.
  explicit FolderLock(const Path& folder);
  ~FolderLock();
  FolderLock(const FolderLock&) = delete;

  // False on a file system that has no locks.
  bool is_held() const { return is_held_; }

 private:
  Path path_;
  Descriptor file_;
  bool is_held_ = false;
};

}  // namespace shardwise::checkpoint
