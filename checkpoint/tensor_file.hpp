// Reads and writes safetensors files piece by piece.
//
// A checkpoint's shard file begins with a *checksum table*: a tensor that has a checksum for each
// chunk of each other tensor, so that any part can be verified alone. The manifest in turn has a
// checksum of the header and that table. A shard in memory has no table, only the header's
// checksum.
#pragma once

#include <functional>
#include <optional>
#include <unordered_map>

#include "checkpoint/file.hpp"
#include "checkpoint/safetensors.hpp"

namespace shardwise::checkpoint {

// The size of a chunk is part of the format. One is still in the cache when it is checksummed.
constexpr size_t kChunkBytes = size_t{256} << 10;

// What a manifest records of a shard file: its size, and the checksum of its header and table.
struct FileChecksum {
  uint64_t file_bytes = 0;
  uint64_t checksum = 0;
};

uint64_t checksum(std::span<const std::byte> bytes, uint64_t seed = 0);
uint64_t checksum(std::string_view text);

// Reads a whole file of JSON, and returns what `parse` makes of it. Errors name the file.
template <class Result>
Result parse_file(const Path& path, File::Links links, Result (*parse)(std::string_view)) {
  const std::string text = File::open(path, links).read_all(kMaxJsonBytes);
  Result result;
  about(path.native(), [&] { result = parse(text); });
  return result;
}

class TensorReader {
 public:
  // Reads the header. With `expected`, the reader checks all that it reads against the checksums.
  TensorReader(File file, std::optional<FileChecksum> expected);

  const Path& path() const { return file_.path(); }
  const std::vector<TensorInfo>& tensors() const { return tensors_; }
  // Returns the tensor of that name, or null.
  const TensorInfo* find(const std::string& name) const;
  void read(const TensorInfo& info, uint64_t offset, std::span<std::byte> into) const;
  // As File's `suspend` and `resume`.
  void suspend() { file_.suspend(); }
  void resume() { file_.resume(); }

 private:
  void read_checksums(std::string prefix, const FileChecksum& expected);

  File file_;
  uint64_t data_start_ = 0;
  std::vector<TensorInfo> tensors_;
  std::unordered_map<std::string_view, size_t> index_;
  std::vector<uint64_t> checksums_;
  // Where each tensor's checksums start in the table. Empty if there is no table.
  std::vector<size_t> first_chunks_;
};

enum class Checksums : uint8_t { kWithout, kWith };

// Where tensors will lie in a file: the table first, if there is one, and then the tensors in
// `order`. The widest types go first, so that every tensor is aligned.
struct FileLayout {
  std::string header;
  std::vector<size_t> order;
};

FileLayout lay_out(const std::vector<TensorInfo>& tensors, const Metadata& metadata,
                   Checksums checksums);

// Gives `bytes` of the tensor `index`, from `offset` on. They stay valid until it is called again.
using TensorSource = std::function<const std::byte*(size_t index, uint64_t offset, size_t bytes)>;

// Writes a whole file, and makes it durable. With checksums it goes through the source twice, since
// the table comes before the data and some mounts cannot seek.
FileChecksum write_tensors(File file, const std::vector<TensorInfo>& tensors,
                           const Metadata& metadata, Checksums checksums,
                           const TensorSource& source);

}  // namespace shardwise::checkpoint
