// Safetensors files, read and written piece by piece.
//
// A *sealed* file begins with a tensor of checksums, one for each chunk of each other tensor, so
// that any part can be verified alone. Its seal vouches for the header and for those checksums.
#pragma once

#include <functional>
#include <optional>
#include <unordered_map>

#include "checkpoint/file.hpp"
#include "checkpoint/safetensors.hpp"

namespace shardwise::checkpoint {

// Part of the format. A chunk is still in the cache when it is checksummed.
constexpr size_t kChunkBytes = size_t{256} << 10;

struct FileChecksum {
  uint64_t file_bytes = 0;
  uint64_t checksum = 0;
};

uint64_t checksum(std::span<const std::byte> bytes);

class TensorReader {
 public:
  // With a seal, it checks all that it reads.
  TensorReader(File file, std::optional<FileChecksum> seal);

  const Path& path() const { return file_.path(); }
  const std::vector<Entry>& entries() const { return entries_; }
  // Null if there is none.
  const Entry* find(const std::string& name) const;
  void read(const Entry& entry, uint64_t offset, std::span<std::byte> into) const;
  // As File's.
  void suspend() { file_.suspend(); }
  void resume() { file_.resume(); }

 private:
  void read_checksums(std::string prefix, const FileChecksum& seal);

  File file_;
  uint64_t data_start_ = 0;
  std::vector<Entry> entries_;
  std::unordered_map<std::string_view, size_t> index_;
  std::vector<uint64_t> checksums_;
  // For each entry; empty unless it is sealed.
  std::vector<size_t> first_chunks_;
};

// Gives `bytes` of the tensor `index`, from `offset` on. They stay valid until it is called again.
using TensorSource = std::function<const std::byte*(size_t index, uint64_t offset, size_t bytes)>;

// Writes a whole file and finishes it. The widest types go first, so that every tensor is aligned.
// For a sealed file it goes through the source twice, since the checksums come before the data.
FileChecksum write_tensors(File file, const std::vector<Entry>& entries, const Metadata& metadata,
                           bool sealed, const TensorSource& source);

}  // namespace shardwise::checkpoint
