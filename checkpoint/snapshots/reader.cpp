#include "checkpoint/snapshots/reader.hpp"

#include "bootstrap/join.hpp"
#include "core/interruption.hpp"

namespace shardwise::checkpoint {

std::shared_ptr<launch::SnapshotClient> connect_to_stores(double timeout) {
  std::optional<launch::StoreDirectory> directory = launch::StoreDirectory::of_process();
  if (!directory) return nullptr;
  return std::make_shared<launch::SnapshotClient>(std::move(*directory), timeout, [] {
    fail_if_interrupted("while it waited for the launcher");
  });
}

SnapshotReader::SnapshotReader(const Path& path)
    : stores_(connect_to_stores(bootstrap::choose_timeout(0))) {
  require_file(stores_ != nullptr, path.native(), ": this process's launcher holds no snapshots");
  path_ = SnapshotPath::parse(path);
}

launch::SnapshotClient::OpenPart SnapshotReader::open_part(size_t rank) const {
  require_file(rank < holders().size(), kName, ": its path names too few parts");
  return stores_->open({path_.series, path_.time, static_cast<int64_t>(rank)}, holders()[rank]);
}

Manifest SnapshotReader::read_manifest() const {
  const launch::SnapshotClient::OpenPart part = open_part(0);
  const uint64_t bytes = part.info.bytes - part.info.shard_bytes;
  require_file(bytes <= kMaxJsonBytes, kName, ": its manifest is too long");
  std::string text(bytes, '\0');
  stores_->read(part, part.info.shard_bytes, std::as_writable_bytes(std::span(text)));
  Manifest manifest;
  about(kName, [&] { manifest = parse_manifest(text); });
  return manifest;
}

File SnapshotReader::open_shard(size_t rank) const {
  const auto part = std::make_shared<launch::SnapshotClient::OpenPart>(open_part(rank));
  const auto read = [stores = stores_, part](uint64_t offset, std::span<std::byte> into) {
    stores->read(*part, offset, into);
  };
  return File::in_memory(cat("rank ", rank, "'s part of ", kName), part->info.shard_bytes, read);
}

}  // namespace shardwise::checkpoint
