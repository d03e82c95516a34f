// odd_mount HABITS BACKING_FOLDER MOUNT_POINT
//
// A view of a folder with the habits of a network file system. Two views of one folder stand for
// two machines. HABITS has any of these letters:
//   l  Record locks on files reach the other view. All other locks stay in this one, as on NFS.
//   n  A look-up that has failed is remembered for 30 seconds, as on NFS.
//   c  A new file is hidden from the other view until it is closed, as with s3fs.
//   s  Writes must come in order, as with rclone.
// While the backing folder has a file "stall", the next write to a shard renames that to "stalled",
// and waits until it is gone.
#define _GNU_SOURCE          // NOLINT(bugprone-reserved-identifier): the C library's name.
#define FUSE_USE_VERSION 31  // NOLINT(modernize-macro-to-enum): fuse.h tests it.
#include <dirent.h>
#include <errno.h>
#include <fuse.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

enum { kMaxFiles = 1024, kMaxPath = 1024 };

static const char* habits;
// For each descriptor: the name that it gets when it is closed, if it has none yet.
static char hidden[kMaxFiles][kMaxPath];

static int has(char habit) { return strchr(habits, habit) != NULL; }
static int outcome(long result) { return result < 0 ? -errno : (int)result; }
// The process works in the backing folder.
static const char* backing(const char* path) { return path[1] != '\0' ? path + 1 : "."; }

static int hidden_as(const char* path) {
  for (int fd = 0; fd < kMaxFiles; ++fd) {
    if (strcmp(hidden[fd], backing(path)) == 0) return fd;
  }
  return -1;
}

static void* on_init(struct fuse_conn_info* connection, struct fuse_config* config) {
  (void)connection;
  config->entry_timeout = config->attr_timeout = 0;
  config->negative_timeout = has('n') ? 30 : 0;
  config->hard_remove = config->direct_io = 1;
  return NULL;
}

static int on_getattr(const char* path, struct stat* status, struct fuse_file_info* file) {
  const int fd = file != NULL ? (int)file->fh : hidden_as(path);
  return outcome(fd >= 0 ? fstat(fd, status) : lstat(backing(path), status));
}

static int on_readdir(const char* path, void* list, fuse_fill_dir_t add, off_t offset,
                      struct fuse_file_info* file, enum fuse_readdir_flags flags) {
  (void)offset, (void)file, (void)flags;
  DIR* folder = opendir(backing(path));
  if (folder == NULL) return -errno;
  for (const struct dirent* entry = NULL; (entry = readdir(folder)) != NULL;) {
    add(list, entry->d_name, NULL, 0, 0);
  }
  return closedir(folder);
}

static int on_open(const char* path, struct fuse_file_info* file) {
  const int fd = open(backing(path), file->flags, 0666);
  file->fh = fd;
  return fd < 0 ? -errno : 0;
}

static int on_create(const char* path, mode_t mode, struct fuse_file_info* file) {
  if (!has('c')) return on_open(path, file);
  const int fd = open(".", O_TMPFILE | O_RDWR, mode);
  if (fd < 0) return -errno;
  snprintf(hidden[fd], kMaxPath, "%s", backing(path));
  file->fh = fd;
  return 0;
}

static int on_flush(const char* path, struct fuse_file_info* file) {
  (void)path;
  char* name = hidden[file->fh];
  char source[kMaxPath];
  snprintf(source, sizeof source, "/proc/self/fd/%d", (int)file->fh);
  const int result =
      *name != '\0' ? linkat(AT_FDCWD, source, AT_FDCWD, name, AT_SYMLINK_FOLLOW) : 0;
  *name = '\0';
  return outcome(result);
}

static int on_release(const char* path, struct fuse_file_info* file) {
  (void)path;
  return outcome(close((int)file->fh));
}

static int on_read(const char* path, char* data, size_t bytes, off_t offset,
                   struct fuse_file_info* file) {
  (void)path;
  return outcome(pread((int)file->fh, data, bytes, offset));
}

static int on_write(const char* path, const char* data, size_t bytes, off_t offset,
                    struct fuse_file_info* file) {
  if (path != NULL && strstr(path, "/shard-") != NULL && rename("stall", "stalled") == 0) {
    while (access("stalled", F_OK) == 0) usleep(1000);
  }
  if (has('s') && offset != lseek((int)file->fh, 0, SEEK_END)) return -ESPIPE;
  return outcome(pwrite((int)file->fh, data, bytes, offset));
}

static int on_lock(const char* path, struct fuse_file_info* file, int command, struct flock* lock) {
  (void)path;
  lock->l_pid = 0;
  return outcome(fcntl((int)file->fh, command == F_GETLK ? F_OFD_GETLK : F_OFD_SETLK, lock));
}

static int on_mkdir(const char* path, mode_t mode) { return outcome(mkdir(backing(path), mode)); }
static int on_rmdir(const char* path) { return outcome(rmdir(backing(path))); }
static int on_unlink(const char* path) { return outcome(unlink(backing(path))); }

static int on_rename(const char* from, const char* to, unsigned flags) {
  (void)flags;
  return outcome(rename(backing(from), backing(to)));
}

int main(int count, char** words) {
  if (count != 4 || chdir(words[2]) != 0) return 2;
  habits = words[1];
  const struct fuse_operations operations = {.init = on_init,
                                             .getattr = on_getattr,
                                             .readdir = on_readdir,
                                             .open = on_open,
                                             .create = on_create,
                                             .flush = on_flush,
                                             .release = on_release,
                                             .read = on_read,
                                             .write = on_write,
                                             .mkdir = on_mkdir,
                                             .rmdir = on_rmdir,
                                             .unlink = on_unlink,
                                             .rename = on_rename,
                                             .lock = has('l') ? on_lock : NULL};
  struct fuse_args arguments = FUSE_ARGS_INIT(1, words);
  struct fuse* mount = fuse_new(&arguments, &operations, sizeof operations, NULL);
  if (mount == NULL || fuse_mount(mount, words[3]) != 0) return 1;
  fuse_set_signal_handlers(fuse_get_session(mount));
  fuse_loop(mount);
  fuse_unmount(mount);
  return 0;
}
