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
  // It must not exist.
  static File create(const Path& path);

  const Path& path() const { return path_; }
  uint64_t size() const;
  void read(uint64_t offset, std::span<std::byte> into) const;
  std::string read_all(uint64_t limit) const;

  void write(uint64_t offset, std::span<const std::byte> bytes) const;
  // Starts the disk on a range, so that sync has less to wait for.
  void start_writeback(uint64_t offset, uint64_t bytes) const;
  void sync() const;

 private:
  File(Path path, Descriptor descriptor)
      : path_(std::move(path)), descriptor_(std::move(descriptor)) {}

  Path path_;
  Descriptor descriptor_;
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
