// Keeps other saves and rotations out of a checkpoint's folder.
#pragma once

#include "checkpoint/folder.hpp"

namespace shardwise::checkpoint {

// It is a record lock on a file in the folder. Between machines, NFS, Lustre and GPFS honour that
// kind, and no lock on a folder itself.
class FolderLock {
 public:
  // Throws if the folder is locked.
  explicit FolderLock(const Path& folder);
  ~FolderLock();
  FolderLock(const FolderLock&) = delete;

  // Some file systems have no locks.
  bool is_real() const { return is_real_; }

 private:
  Path path_;
  Descriptor file_;
  bool is_real_ = false;
};

}  // namespace shardwise::checkpoint
