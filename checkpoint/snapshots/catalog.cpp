#include "checkpoint/snapshots/catalog.hpp"

#include <map>
#include <sstream>

#include "bootstrap/join.hpp"
#include "core/interruption.hpp"

namespace shardwise::checkpoint {
namespace {

// A path goes on with the series, the time and the holders, each after a slash.
constexpr std::string_view kScheme = "snapshot:/";

}  // namespace

std::shared_ptr<launch::SnapshotClient> connect_to_stores(double timeout) {
  std::optional<launch::StoreDirectory> directory = launch::StoreDirectory::of_process();
  if (!directory) return nullptr;
  return std::make_shared<launch::SnapshotClient>(std::move(*directory), timeout, [] {
    fail_if_interrupted("while it waited for the launcher");
  });
}

uint64_t series_of(const Path& folder) {
  return checksum((folder / "").lexically_normal().native());
}

Path HeldSnapshot::path() const {
  return cat(kScheme, "/", series_of(folder), "/", time, "/", joined(holders, "/"));
}

std::vector<HeldSnapshot> list_snapshots(launch::SnapshotClient& stores) {
  struct Found {
    HeldSnapshot snapshot;
    std::vector<int> copies;
  };
  std::map<std::pair<int64_t, uint64_t>, Found, std::greater<>> by_time;
  for (const auto& [part, folder, machine] : stores.list()) {
    const int64_t rank = part.name.rank;
    if (rank < 0 || rank >= part.ranks || part.ranks > kMaxRanks) continue;
    auto& [snapshot, copies] = by_time[{part.name.time, part.name.series}];
    snapshot.folder = folder;
    snapshot.time = part.name.time;
    snapshot.follows_backed_up = part.follows_backed_up != 0;
    snapshot.holders.resize(part.ranks, HeldSnapshot::kNowhere);
    copies.resize(part.ranks);
    if (copies[rank]++ == 0 || part.is_backup == 0) snapshot.holders[rank] = machine;
    snapshot.is_backed_up = std::ranges::min(copies) >= 2;
  }
  std::vector<HeldSnapshot> snapshots;
  snapshots.reserve(by_time.size());
  for (auto& [key, found] : by_time) snapshots.push_back(std::move(found.snapshot));
  return snapshots;
}

bool SnapshotReader::is_its_path(const Path& path) { return path.native().starts_with(kScheme); }

SnapshotReader::SnapshotReader(const Path& path)
    : stores_(connect_to_stores(bootstrap::choose_timeout(0))) {
  require_file(stores_ != nullptr, path.native(), ": this process's launcher holds no snapshots");
  std::istringstream fields(path.native().substr(kScheme.size()));
  char slash = 0;
  fields >> slash >> series_ >> slash >> time_;
  for (int holder = 0; fields >> slash >> holder;) holders_.push_back(holder);
  require_file(!holders_.empty(), path.native(), ": it is not the path of a snapshot");
}

launch::SnapshotClient::OpenPart SnapshotReader::open_part(size_t rank) const {
  require_file(rank < holders_.size(), kName, ": its path names too few parts");
  return stores_->open({series_, time_, static_cast<int64_t>(rank)}, holders_[rank]);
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
