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
// A multiple of a chunk.
constexpr size_t kRequestBytes = size_t{4} << 20;

// Gathers small pieces into few writes.
class Appender {
 public:
  explicit Appender(File& file) : file_(file) {}

  void append(std::span<const std::byte> bytes) {
    if (pending_.size() + bytes.size() >= kChunkBytes) flush();
    if (bytes.size() >= kChunkBytes / 4 && pending_.empty()) return write(bytes);
    pending_.insert(pending_.end(), bytes.begin(), bytes.end());
  }
  // Returns how much it has written.
  uint64_t flush() {
    write(pending_);
    pending_.clear();
    return written_;
  }

 private:
  void write(std::span<const std::byte> bytes) {
    if (bytes.empty()) return;
    file_.append(bytes);
    written_ += bytes.size();
    if (written_ - written_back_ < 2 * kRequestBytes) return;
    file_.start_writeback();
    written_back_ = written_;
  }

  File& file_;
  uint64_t written_ = 0;
  uint64_t written_back_ = 0;
  std::vector<std::byte> pending_;
};

}  // namespace

uint64_t checksum(std::span<const std::byte> bytes) {
  return XXH3_64bits(bytes.data(), bytes.size());
}

TensorReader::TensorReader(File file, std::optional<FileChecksum> seal) : file_(std::move(file)) {
  const std::string& name = path().native();
  const uint64_t size = file_.size();
  uint64_t length = UINT64_MAX;
  if (size >= sizeof length) file_.read(0, std::as_writable_bytes(std::span(&length, 1)));
  demand(length <= kMaxJsonBytes, name, ": it is ", size < sizeof length ? "cut short, or " : "",
         "not a safetensors file");
  data_start_ = sizeof length + length;
  demand(data_start_ <= size, name, ": it is cut short in its header");
  std::string prefix;
  prefix.reserve(data_start_ + (seal ? length / 4 : 0));  // The checksums will follow.
  prefix.resize(data_start_);
  file_.read(0, std::as_writable_bytes(std::span(prefix)));
  about(name, [&] {
    entries_ = parse_header(std::string_view(prefix).substr(sizeof length), size - data_start_);
  });
  if (seal) read_checksums(std::move(prefix), *seal);
  for (size_t i = 0; i < entries_.size(); ++i) index_.emplace(entries_[i].name, i);
}

void TensorReader::read_checksums(std::string prefix, const FileChecksum& seal) {
  // The table is not one of the tensors.
  const auto table = std::find_if(entries_.begin(), entries_.end(),
                                  [](const Entry& e) { return e.name == kChecksums; });
  const uint64_t table_end = table != entries_.end() ? table->end : UINT64_MAX;
  if (table != entries_.end()) entries_.erase(table);
  size_t chunks = 0;
  for (const Entry& entry : entries_) {
    first_chunks_.push_back(chunks);
    chunks += divide_up(entry.bytes(), kChunkBytes);
  }
  bool fits = file_.size() == seal.file_bytes && table_end == chunks * sizeof(uint64_t) &&
              table_end <= kMaxJsonBytes;
  if (fits) {
    checksums_.resize(chunks);
    file_.read(data_start_, std::as_writable_bytes(std::span(checksums_)));
    prefix.append(reinterpret_cast<const char*>(checksums_.data()), table_end);
    fits = checksum(std::as_bytes(std::span(prefix))) == seal.checksum;
  }
  demand(fits, path().native(),
         ": it is from another save, or its header or checksums are damaged");
}

const Entry* TensorReader::find(const std::string& name) const {
  const auto found = index_.find(name);
  return found != index_.end() ? &entries_[found->second] : nullptr;
}

void TensorReader::read(const Entry& entry, uint64_t offset, std::span<std::byte> into) const {
  const uint64_t start = data_start_ + entry.begin;
  if (first_chunks_.empty()) return file_.read(start + offset, into);

  std::vector<std::byte> spare;
  while (!into.empty()) {
    const size_t chunk = offset / kChunkBytes;
    const size_t skipped = offset % kChunkBytes;
    const size_t length = std::min<uint64_t>(kChunkBytes, entry.bytes() - chunk * kChunkBytes);
    const size_t wanted = std::min(length - skipped, into.size());
    if (wanted < length) spare.resize(length);
    const std::span<std::byte> whole = wanted < length ? std::span(spare) : into.first(length);
    file_.read(start + chunk * kChunkBytes, whole);
    if (checksum(whole) != checksums_[first_chunks_[&entry - entries_.data()] + chunk]) {
      fail(Status::kFile, path().native(), ": tensor ", in_quotes(entry.name),
           " is damaged, in the ", length, " bytes from byte ", chunk * kChunkBytes, " of it");
    }
    if (wanted < length) std::memcpy(into.data(), spare.data() + skipped, wanted);
    into = into.subspan(wanted);
    offset += wanted;
  }
}

FileChecksum write_tensors(File file, const std::vector<Entry>& entries, const Metadata& metadata,
                           bool sealed, const TensorSource& source) {
  const auto width = [&](size_t index) { return entries[index].type->bits; };
  const auto bytes_of = [&](size_t index) {
    return byte_count(*entries[index].type, entries[index].shape);
  };
  std::vector<size_t> order(entries.size());
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(),
                   [&](size_t a, size_t b) { return width(a) > width(b); });

  int64_t chunks = 0;
  for (const size_t index : order) chunks += sealed ? divide_up(bytes_of(index), kChunkBytes) : 0;
  const Entry table{kChecksums, &element_type(Dtype::kI64), {chunks}};
  std::vector<const Entry*> laid_out(sealed ? 1 : 0, &table);
  for (const size_t index : order) laid_out.push_back(&entries[index]);
  std::string prefix = format_header(laid_out, metadata);

  const auto for_each_chunk = [&](const auto& visit) {
    for (const size_t index : order) {
      const uint64_t total = bytes_of(index);
      for (uint64_t offset = 0; offset < total; offset += kRequestBytes) {
        const size_t length = std::min<uint64_t>(kRequestBytes, total - offset);
        const std::byte* given = source(index, offset, length);
        for (size_t done = 0; done < length; done += kChunkBytes) {
          visit(std::span(given + done, std::min(kChunkBytes, length - done)));
        }
      }
    }
  };
  if (sealed) {
    for_each_chunk([&](std::span<const std::byte> chunk) {
      const uint64_t sum = checksum(chunk);
      prefix.append(reinterpret_cast<const char*>(&sum), sizeof sum);
    });
  }

  Appender out(file);
  out.append(std::as_bytes(std::span(prefix)));
  for_each_chunk([&](std::span<const std::byte> chunk) { out.append(chunk); });
  const FileChecksum seal{out.flush(), checksum(std::as_bytes(std::span(prefix)))};
  file.finish();
  return seal;
}

}  // namespace shardwise::checkpoint
