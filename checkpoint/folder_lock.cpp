#include "checkpoint/folder_lock.hpp"

#include <sys/stat.h>

namespace shardwise::checkpoint {
namespace {

bool set_lock(const Descriptor& file, short type) {
  struct flock whole {};
  whole.l_type = type;
  return fcntl(file.get(), F_OFD_SETLK, &whole) == 0;
}

// Whether `path` still names the open file.
bool is_named(const Descriptor& file, const Path& path) {
  struct stat held {};
  struct stat named {};
  return fstat(file.get(), &held) == 0 && stat(path.c_str(), &named) == 0 &&
         held.st_ino == named.st_ino;
}

}  // namespace

FolderLock::FolderLock(const Path& folder) : path_(folder / kLockName) {
  // Each holder removes the file, so the one that was opened may be gone by the time it is locked.
  // On a mount that shows no file until it is closed, the first attempt looks like that too.
  for (int attempt = 0; attempt < 3; ++attempt) {
    file_ = Descriptor(open(path_.c_str(), O_WRONLY | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0666));
    if (!file_ || !set_lock(file_, F_WRLCK)) {
      const bool is_taken = file_ && (errno == EAGAIN || errno == EACCES);
      require_file(!is_taken, folder.native(), ": another save is writing to it");
      return;
    }
    is_held_ = is_named(file_, path_);
    if (is_held_) return;
    file_ = {};
  }
}

FolderLock::~FolderLock() {
  if (!is_held_) file_ = {};
  unlink(path_.c_str());
  // Closing would not be enough, if the process has forked since.
  if (is_held_) set_lock(file_, F_UNLCK);
}

}  // namespace shardwise::checkpoint
