#include "checkpoint/snapshots/write_out.hpp"

#include "bootstrap/join.hpp"
#include "checkpoint/commit.hpp"
#include "checkpoint/serializer.hpp"
#include "core/log.hpp"

namespace shardwise::checkpoint {
namespace {

constexpr const char* kWriteOutCall = "writing the snapshots";

// Returns the snapshots to write, and logs why it leaves out a series.
std::vector<HeldSnapshot> choose_snapshots(launch::SnapshotClient& stores) {
  std::vector<HeldSnapshot> chosen;
  std::set<uint64_t> settled;
  std::map<uint64_t, Path> broken;
  for (HeldSnapshot& snapshot : list_snapshots(stores)) {
    const uint64_t series = series_of(snapshot.folder);
    if (!snapshot.is_whole()) broken[series] = snapshot.folder;
    if (!snapshot.is_whole() || !settled.insert(series).second) continue;
    int64_t written = 0;
    despite_errors([&] { written = read_manifest(snapshot.folder / kWrittenSnapshot).time; });
    if (snapshot.folder.empty()) {
      log(LogLevel::kError,
          "the latest snapshot is not written, since the program has named no "
          "folder for it. Resuming from a folder names one.");
    } else if (written <= snapshot.time) {
      chosen.push_back(std::move(snapshot));
    }
  }
  for (const auto& [series, folder] : broken) {
    if (settled.contains(series)) continue;
    log(LogLevel::kError, cat("no snapshot is written to ", folder.native(),
                              ", since these machines have no whole one"));
  }
  return chosen;
}

// Copies a shard to a file, and adds the checksums that it lacks in memory.
FileChecksum copy_shard(const TensorReader& shard, File file) {
  std::vector<std::byte> staged;
  const auto source = [&](size_t index, uint64_t offset, size_t bytes) {
    staged.resize(bytes);
    shard.read(shard.tensors()[index], offset, staged);
    return staged.data();
  };
  return write_tensors(std::move(file), shard.tensors(), shard_metadata(), Checksums::kWith,
                       source);
}

void write_out(Communicator& comm, int machine, const Path& snapshot, const Path& folder) {
  std::optional<SnapshotReader> reader;
  Manifest manifest;
  comm.all_or_none(kWriteOutCall, [&] { manifest = reader.emplace(snapshot).read_manifest(); });
  const std::vector<FileChecksum> in_memory = manifest.files;
  OwnShards shards{
      .total = in_memory.size(), .indices = {}, .write = [&](size_t index, File file) {
        return copy_shard({reader->open_shard(index), in_memory[index]}, std::move(file));
      }};
  for (size_t index = 0; index < shards.total; ++index) {
    if (reader->holders().at(index) == machine) shards.indices.push_back(index);
  }
  Rotation rotation;
  rotation.adopt(manifest.rotation);
  write_checkpoint(comm, folder, manifest, shards, 0, rotation);
  if (comm.rank() == 0)
    log(LogLevel::kError, cat("the latest snapshot is now in ", folder.native()));
}

}  // namespace

void write_out_snapshots() {
  setenv("SHARDWISE_TRANSPORT", "tcp", 1);  // The job's own choice may be only for its ranks.
  bootstrap::JoinRequest request;
  request.open_device = [](int /*local_rank*/, int /*local_size*/) {};
  Communicator comm(bootstrap::join(std::move(request)), open_kernels({.threads = 1}));
  const auto stores = connect_to_stores(comm.timeout());
  std::vector<HeldSnapshot> chosen;
  comm.all_or_none(kWriteOutCall, [&] {
    require(stores != nullptr, "the launcher's memory cannot be opened through /proc");
    if (comm.rank() == 0) chosen = choose_snapshots(*stores);
  });
  chosen.resize(comm.share(chosen.size(), kWriteOutCall)[0]);
  for (const HeldSnapshot& snapshot : chosen) {
    const Path path = comm.text_from(0, snapshot.path(), kWriteOutCall);
    const Path folder = comm.text_from(0, snapshot.folder / kWrittenSnapshot, kWriteOutCall);
    write_out(comm, stores->directory().machine, path, folder);
  }
}

}  // namespace shardwise::checkpoint
