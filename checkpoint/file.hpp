// Files and folders, with durable writes, errors that name the file, and care for network mounts.
#pragma once

#include <filesystem>
#include <functional>
#include <span>
#include <vector>

#include "core/device.hpp"
#include "core/host/descriptor.hpp"

namespace shardwise::checkpoint {

using Path = std::filesystem::path;

// As `require`, but fails with kFile: for a fault in stored data, and not in an argument.
template <class... Parts>
void require_file(bool condition, const Parts&... complaint) {
  if (!condition) fail(Status::kFile, complaint...);
}

// Reports the system call that has just set errno.
[[noreturn]] void fail_on(const Path& path, std::string_view action);

// A file that is open for either reading or writing.
class File {
 public:
  enum class Links : uint8_t { kFollow, kRefuse };

  // Opens a file for reading. It must be a regular file, since reading others might never end.
  static File open(const Path& path, Links links);
  // Makes a file of `size` bytes that is on no file system. `reader` is asked only for those.
  using Reader = std::function<void(uint64_t offset, std::span<std::byte> into)>;
  static File in_memory(Path name, uint64_t size, Reader reader);
  // Creates a file for writing, which must not exist yet.
  static File create(const Path& path);
  // Empties an existing file, and opens it for writing.
  static File overwrite(const Path& path);

  const Path& path() const { return path_; }
  // The size that the file had when it was opened, or how much has been written to it.
  uint64_t size() const { return size_; }
  // Fills `into` from `offset` on, and throws if the file ends before that.
  void read(uint64_t offset, std::span<std::byte> into) const;
  std::string read_all(uint64_t limit) const;
  // Releases the descriptor until `resume`, which throws if the file has changed meanwhile.
  void suspend() { descriptor_ = {}; }
  void resume();

  // Writes at the end, and gathers small pieces into few writes. Files are written only in order,
  // since mounted object stores cannot seek.
  void append(std::span<const std::byte> bytes);
  // Makes the file durable and closes it. Some file systems show it to others only then.
  void finish();

 private:
  File(Path path, Descriptor descriptor)
      : path_(std::move(path)), descriptor_(std::move(descriptor)) {}
  void write_now(std::span<const std::byte> bytes);

  Path path_;
  Descriptor descriptor_;
  uint64_t size_ = 0;
  // When the file was last changed, in seconds and nanoseconds.
  std::pair<int64_t, int64_t> changed_;
  // Set for a file in memory.
  Reader reader_;
  // What has been appended, but not yet written.
  std::vector<std::byte> pending_;
  // How much the disk has been told to start on.
  uint64_t written_back_ = 0;
};

// Renames a file atomically, over whatever has that name. Sync the folder to make that durable.
void rename_file(const Path& from, const Path& to);

// Removes a file in its destructor, unless the file has been kept. A renamed file is out of reach.
class TemporaryFile {
 public:
  explicit TemporaryFile(Path path) : path_(std::move(path)) {}
  TemporaryFile(TemporaryFile&& other) noexcept : path_(std::exchange(other.path_, {})) {}
  ~TemporaryFile() {
    if (!path_.empty()) unlink(path_.c_str());
  }

  const Path& path() const { return path_; }
  void keep() { path_.clear(); }

 private:
  Path path_;
};

// Whether there is such a name. A network file system may remember for a minute that there was
// none, so a failed look-up is checked against a listing, and repeated until the two agree.
bool is_present(const Path& path);
// Whether `path` is a folder, or a link to one.
bool is_folder(const Path& path);
// Refuses what a shell or a library for object stores would have taken for another place.
void check_is_local(const Path& path);
// Makes the names in a folder durable.
void sync_folder(const Path& folder);
// Makes a folder and its parents, durably, unless it exists.
void make_folder(const Path& folder);
Path parent_of(const Path& path);
// Lists a folder. One that does not exist is empty.
std::vector<Path> list_folder(const Path& folder);
// Removes, as far as it can, the files in `folder` whose names satisfy `is_unwanted`.
void remove_files(const Path& folder, const std::function<bool(const std::string&)>& is_unwanted);
// Spells a number as 16 hexadecimal digits.
std::string hex(uint64_t value);
// Returns 16 random hexadecimal digits.
std::string random_tag();

}  // namespace shardwise::checkpoint
