#include "checkpoint/tensor_file.hpp"

#include <xxhash.h>
#ifdef SHARDWISE_XXH_DISPATCH
#include <xxh_x86dispatch.h>
#endif

#include <algorithm>
#include <cstring>
#include <numeric>

namespace shardwise::checkpoint {
namespace {

constexpr const char* kChecksums = "/checksums";
// How much is asked of a TensorSource at once. It is a multiple of a chunk.
constexpr size_t kRequestBytes = size_t{4} << 20;

}  // namespace

uint64_t checksum(std::span<const std::byte> bytes, uint64_t seed) {
  return XXH3_64bits_withSeed(bytes.data(), bytes.size(), seed);
}

uint64_t checksum(std::string_view text) { return checksum(std::as_bytes(std::span(text))); }

TensorReader::TensorReader(File file, std::optional<FileChecksum> expected)
    : file_(std::move(file)) {
  const std::string& name = path().native();
  const uint64_t size = file_.size();
  uint64_t length = UINT64_MAX;
  if (size >= sizeof length) file_.read(0, std::as_writable_bytes(std::span(&length, 1)));
  require_file(length <= kMaxJsonBytes, name, ": it is ",
               size < sizeof length ? "cut short, or " : "", "not a safetensors file");
  data_start_ = sizeof length + length;
  require_file(data_start_ <= size, name, ": it is cut short in its header");
  std::string prefix;
  prefix.reserve(data_start_ + (expected ? length / 4 : 0));  // The checksums will follow.
  prefix.resize(data_start_);
  file_.read(0, std::as_writable_bytes(std::span(prefix)));
  about(name, [&] {
    tensors_ = parse_header(std::string_view(prefix).substr(sizeof length), size - data_start_);
  });
  if (expected) read_checksums(std::move(prefix), *expected);
  for (size_t i = 0; i < tensors_.size(); ++i) index_.emplace(tensors_[i].name, i);
}

// Reads the table, if there is one, and checks it and the header, which is in `prefix`.
void TensorReader::read_checksums(std::string prefix, const FileChecksum& expected) {
  bool fits = file_.size() == expected.file_bytes;
  if (const auto table = std::ranges::find(tensors_, kChecksums, &TensorInfo::name);
      table != tensors_.end()) {
    const uint64_t table_end = table->end;
    tensors_.erase(table);
    size_t chunks = 0;
    for (const TensorInfo& info : tensors_) {
      first_chunks_.push_back(chunks);
      chunks += divide_up(info.bytes(), kChunkBytes);
    }
    fits &= table_end == chunks * sizeof(uint64_t) && table_end <= kMaxJsonBytes;
    if (fits) {
      checksums_.resize(chunks);
      file_.read(data_start_, std::as_writable_bytes(std::span(checksums_)));
      prefix.append(reinterpret_cast<const char*>(checksums_.data()), table_end);
    }
  }
  require_file(fits && checksum(prefix) == expected.checksum, path().native(),
               ": it is from another save, or its header or checksums are damaged");
}

const TensorInfo* TensorReader::find(const std::string& name) const {
  const auto found = index_.find(name);
  return found != index_.end() ? &tensors_[found->second] : nullptr;
}

void TensorReader::read(const TensorInfo& info, uint64_t offset, std::span<std::byte> into) const {
  const uint64_t start = data_start_ + info.begin;
  if (first_chunks_.empty()) return file_.read(start + offset, into);

  // Only a whole chunk can be checked, so one that is wanted in part is read into `spare`.
  std::vector<std::byte> spare;
  while (!into.empty()) {
    const size_t chunk = offset / kChunkBytes;
    const size_t skipped = offset % kChunkBytes;
    const size_t length = std::min<uint64_t>(kChunkBytes, info.bytes() - chunk * kChunkBytes);
    const size_t wanted = std::min(length - skipped, into.size());
    if (wanted < length) spare.resize(length);
    const std::span<std::byte> whole = wanted < length ? std::span(spare) : into.first(length);
    file_.read(start + chunk * kChunkBytes, whole);
    if (checksum(whole) != checksums_[first_chunks_[&info - tensors_.data()] + chunk]) {
      fail(Status::kFile, path().native(), ": tensor ", in_quotes(info.name),
           " is damaged, in the ", length, " bytes from byte ", chunk * kChunkBytes, " of it");
    }
    if (wanted < length) std::memcpy(into.data(), spare.data() + skipped, wanted);
    into = into.subspan(wanted);
    offset += wanted;
  }
}

FileLayout lay_out(const std::vector<TensorInfo>& tensors, const Metadata& metadata,
                   Checksums checksums) {
  std::vector<size_t> order(tensors.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](size_t i) { return tensors[i].type->bits; });

  TensorInfo table{.name = kChecksums, .type = &element_type(Dtype::kI64), .shape = {0}};
  std::vector<const TensorInfo*> laid_out;
  if (checksums == Checksums::kWith) laid_out.push_back(&table);
  for (const size_t i : order) {
    table.shape[0] += divide_up(byte_count(*tensors[i].type, tensors[i].shape), kChunkBytes);
    laid_out.push_back(&tensors[i]);
  }
  return {.header = format_header(laid_out, metadata), .order = std::move(order)};
}

FileChecksum write_tensors(File file, const std::vector<TensorInfo>& tensors,
                           const Metadata& metadata, Checksums checksums,
                           const TensorSource& source) {
  FileLayout layout = lay_out(tensors, metadata, checksums);
  std::string prefix = std::move(layout.header);
  const auto for_each_chunk = [&](const auto& visit) {
    for (const size_t index : layout.order) {
      const uint64_t total = byte_count(*tensors[index].type, tensors[index].shape);
      for (uint64_t offset = 0; offset < total; offset += kRequestBytes) {
        const size_t length = std::min<uint64_t>(kRequestBytes, total - offset);
        const std::byte* given = source(index, offset, length);
        for (size_t done = 0; done < length; done += kChunkBytes) {
          visit(std::span(given + done, std::min(kChunkBytes, length - done)));
        }
      }
    }
  };
  if (checksums == Checksums::kWith) {
    for_each_chunk([&](std::span<const std::byte> chunk) {
      const uint64_t sum = checksum(chunk);
      prefix.append(reinterpret_cast<const char*>(&sum), sizeof sum);
    });
  }

  file.append(std::as_bytes(std::span(prefix)));
  for_each_chunk([&](std::span<const std::byte> chunk) { file.append(chunk); });
  file.finish();
  return {.file_bytes = file.size(), .checksum = checksum(prefix)};
}

}  // namespace shardwise::checkpoint
