// Files, whose errors name them.
#pragma once

#include <filesystem>
#include <span>
#include <vector>

#include "core/error.hpp"
#include "core/host/descriptor.hpp"

namespace shardwise::checkpoint {

using Path = std::filesystem::path;

// For the contents of a file. The message gets the file's name from `about`.
template <class... Parts>
void demand(bool condition, const Parts&... complaint) {
  if (!condition) fail(Status::kFile, complaint...);
}

// Reports the system call that has just set errno.
[[noreturn]] void fail_on(const Path& path, std::string_view action);

class File {
 public:
  enum class Links : uint8_t { kFollow, kRefuse };

  // Only a regular file, since reading anything else might never end.
  static File open(const Path& path, Links links);
  // For writing. The first must not exist, and the second must.
  static File create(const Path& path);
  static File overwrite(const Path& path);

  const Path& path() const { return path_; }
  uint64_t size() const;
  void read(uint64_t offset, std::span<std::byte> into) const;
  std::string read_all(uint64_t limit) const;
  // A file for reading can give its descriptor back for a while. It must not change meanwhile.
  void suspend() { descriptor_ = {}; }
  void resume();

  // Files are written from start to end, since mounted object stores cannot seek.
  void append(std::span<const std::byte> bytes);
  // Starts the disk on what has been appended, so that `finish` has less to wait for.
  void start_writeback();
  // Makes it durable and closes it. Some file systems show it to others only then.
  void finish();

 private:
  // The size and the time of the last change.
  using Version = std::array<int64_t, 3>;

  File(Path path, Descriptor descriptor)
      : path_(std::move(path)), descriptor_(std::move(descriptor)) {}

  Path path_;
  Descriptor descriptor_;
  Version version_{};
  uint64_t written_ = 0;
  uint64_t written_back_ = 0;
};

// Removes a file when it goes, unless it is to be kept.
class Provisional {
 public:
  explicit Provisional(Path path) : path_(std::move(path)) {}
  Provisional(Provisional&& other) noexcept : path_(std::exchange(other.path_, {})) {}
  ~Provisional();

  const Path& path() const { return path_; }
  void keep() { path_.clear(); }
  // In one step, over whatever has that name. It is durable once the folder is synced.
  void rename_to(const Path& to);

 private:
  Path path_;
};

// Whether there is such a name. A network file system may remember for a minute that there was
// none, so a failed look-up is checked against a listing, and repeated until the two agree.
bool is_present(const Path& path);
// Refuses what a shell or a library for object stores would have taken for another place.
void check_is_local(const Path& path);
// Makes the names in a folder durable.
void sync_folder(const Path& folder);
// With its parents, durably.
void make_folder(const Path& folder);
Path parent_of(const Path& path);
std::vector<Path> contents(const Path& folder, std::error_code& error);
// 16 hexadecimal digits.
std::string hex(uint64_t value);
std::string random_tag();

}  // namespace shardwise::checkpoint
