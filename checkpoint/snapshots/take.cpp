#include "checkpoint/snapshots/take.hpp"

#include <sys/mman.h>

#include <future>

#include "checkpoint/snapshots/reader.hpp"
#include "core/deadline.hpp"
#include "core/log.hpp"

namespace shardwise::checkpoint {
namespace {

// A slot in this process's address space. It stays mapped, and pinned for a GPU, since either costs
// more than a snapshot does.
class MappedSlot {
 public:
  MappedSlot(const Descriptor& file, Device& device) : bytes_(lseek(file.get(), 0, SEEK_END)) {
    // A page that cannot be had would otherwise be a SIGBUS.
    while (fallocate(file.get(), 0, 0, bytes_) != 0) {
      if (errno != EINTR) fail_system(cat("allocate ", bytes_, " bytes for a snapshot"));
    }
    void* data =
        mmap(nullptr, bytes_, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_POPULATE, file.get(), 0);
    if (data == MAP_FAILED) fail_system(cat("map ", bytes_, " bytes for a snapshot"));
    mapping_ = Owner(data, [bytes = bytes_](void* start) { munmap(start, bytes); });
    madvise(data, bytes_, MADV_DONTFORK);
    pinning_ = device.pin(data, bytes_);
  }

  // The room for a part.
  std::span<std::byte> room() const {
    return std::span(static_cast<std::byte*>(mapping_.get()), bytes_)
        .subspan(launch::kSlotHeaderBytes);
  }

 private:
  size_t bytes_;
  Owner mapping_;
  Owner pinning_;
};

// The times of the snapshots of a series that matter, or 0. All ranks go by rank 0's.
struct Retention {
  std::vector<int64_t> kept() const { return {latest, backed_up, backing_up}; }

  // The latest time that any snapshot has had, whole or not.
  int64_t newest = 0;
  int64_t latest = 0;
  int64_t backed_up = 0;
  int64_t backing_up = 0;
  bool has_been_backed_up = false;
};

// Finds out what earlier attempts have left.
Retention survey(launch::SnapshotClient& stores, uint64_t series) {
  Retention retention;
  for (const HeldSnapshot& snapshot : list_snapshots(stores)) {
    if (series_of(snapshot.folder) != series) continue;
    retention.newest = std::max(retention.newest, snapshot.time);
    if (snapshot.is_whole()) retention.latest = std::max(retention.latest, snapshot.time);
    if (snapshot.is_backed_up) retention.backed_up = std::max(retention.backed_up, snapshot.time);
    retention.has_been_backed_up |= snapshot.is_backed_up || snapshot.follows_backed_up;
  }
  return retention;
}

// Copies one rank's parts to the next machine, one at a time.
class BackupSender {
 public:
  struct State {
    bool is_busy = false;
    bool is_resting = false;
    // The time of the last snapshot whose part has arrived.
    int64_t copied = 0;
  };

  // Throws if the other machine has had no room. Any other failure is of the machine or its link,
  // which is for the supervisors to deal with.
  State poll() {
    if (copy_.valid() && copy_.wait_for(Seconds(0)) == std::future_status::ready) {
      try {
        rest_ = copy_.get();
        copied_ = copying_;
      } catch (const Error& error) {
        if (error.status() == Status::kMemory) throw;
      }
    }
    return {.is_busy = copy_.valid(), .is_resting = !rest_.passed(), .copied = copied_};
  }

  // `bytes` must stay as they are until the copy is no longer busy.
  void start(const launch::StoreDirectory& directory, double timeout, launch::PartInfo part,
             const Path& folder, const Retention& retention, std::span<const std::byte> bytes) {
    if (!stores_) stores_.emplace(directory, timeout, [] {});
    const std::vector<int>& machines = directory.machines;
    const size_t own = std::ranges::find(machines, directory.machine) - machines.begin();
    const int next = machines[(own + 1) % machines.size()];
    part.is_backup = 1;
    copying_ = part.name.time;
    copy_ = std::async(std::launch::async, [this, next, part, folder, retention, bytes] {
      const Stopwatch copy;
      stores_->reserve(next, part, folder, retention.kept());
      stores_->write(next, part.name, bytes);
      stores_->complete(next, part.name);
      return Deadline(copy.seconds() * timeouts::kSnapshotCopyRestFactor);
    });
  }

 private:
  std::optional<launch::SnapshotClient> stores_;
  // Its result is the end of the rest that follows it.
  std::future<Deadline> copy_;
  int64_t copying_ = 0;
  int64_t copied_ = 0;
  Deadline rest_{0};
};

// What one rank knows of one series. It belongs to the process, since a program may replace its
// engines while it trains.
struct Series {
  // Returns the room of the slot that the store has given.
  std::span<std::byte> map(int slot, size_t bytes, Device& device) {
    const auto known = slots.find(slot);
    if (known != slots.end() && known->second.room().size() >= bytes) return known->second.room();
    slots.erase(slot);
    return slots.try_emplace(slot, stores->open_slot(slot), device).first->second.room();
  }

  std::shared_ptr<launch::SnapshotClient> stores;
  std::map<int, MappedSlot> slots;
  BackupSender backup_sender;
  std::optional<Retention> retention;
  bool has_logged_backups = false;
};

Series& series_state(uint64_t series, int rank) {
  struct All {
    std::mutex mutex;
    std::map<std::pair<uint64_t, int>, Series> by_name;
  };
  All& all = process_local<All>();
  const std::lock_guard lock(all.mutex);
  return all.by_name[{series, rank}];
}

// What each rank tells the others before a snapshot.
struct RankState {
  int rank = 0;
  // Names its launcher's job, or is 0 if that holds no snapshots.
  uint64_t job = 0;
  int64_t time = 0;
  FileChecksum file = {};
  BackupSender::State backup = {};
  Retention retention = {};
};

// Takes note of the backups that have arrived, and returns whether to copy the next snapshot.
bool update_backups(const std::vector<RankState>& ranks, Retention& retention) {
  const auto any = [&](auto holds) {
    return std::ranges::any_of(ranks, holds, &RankState::backup);
  };
  if (any([](const BackupSender::State& each) { return each.is_busy; })) return false;
  const int64_t copy = std::exchange(retention.backing_up, 0);
  if (copy != 0 && !any([&](const BackupSender::State& each) { return each.copied != copy; })) {
    retention.backed_up = copy;
    retention.has_been_backed_up = true;
  }
  return !any([](const BackupSender::State& each) { return each.is_resting; });
}

}  // namespace

bool take_snapshot(const Mesh& mesh, Serializer& serializer, const Path& folder) {
  Communicator& all = mesh.all();
  Manifest& manifest = serializer.manifest();
  const Path root_folder = all.text_from(0, folder, kSnapshotCall);
  const uint64_t name = series_of(root_folder);
  Series& series = series_state(name, mesh.rank());

  RankState own{.rank = mesh.rank(), .time = manifest.time};
  all.all_or_none(kSnapshotCall, [&] {
    if (!series.stores) series.stores = connect_to_stores(all.timeout());
    if (!series.stores) return;
    if (!series.retention)
      series.retention = own.rank == 0 ? survey(*series.stores, name) : Retention();
    own.job = series.stores->directory().token.id();
    own.file = serializer.in_memory();
    own.backup = series.backup_sender.poll();
    own.retention = *series.retention;
  });
  const std::vector<RankState> ranks = all.share(own, kSnapshotCall);
  if (own.job == 0 || std::ranges::count(ranks, own.job, &RankState::job) != all.size())
    return false;

  const launch::StoreDirectory& directory = series.stores->directory();
  Retention& retention = series.retention.emplace(ranks[0].retention);
  const bool backs_up = directory.machines.size() > 1 && update_backups(ranks, retention);
  if (own.rank == 0 && retention.backed_up != own.retention.backed_up &&
      !std::exchange(series.has_logged_backups, true)) {
    log(LogLevel::kInfo, "a snapshot now has all its backups, and would outlive any one machine");
  }
  manifest.time = retention.newest = std::max(ranks[0].time, retention.newest + 1);
  launch::PartInfo part{.name = {name, manifest.time, own.rank},
                        .ranks = all.size(),
                        .shard_bytes = own.file.file_bytes,
                        .follows_backed_up = retention.has_been_backed_up ? 1 : 0};
  std::span<std::byte> bytes;
  all.all_or_none(kSnapshotCall, [&] {
    std::string text;
    if (own.rank == 0) {
      manifest.generation = hex(manifest.time);
      manifest.files.resize(ranks.size());
      for (const RankState& rank : ranks) manifest.files[rank.rank] = rank.file;
      text = format_manifest(manifest);
    }
    part.bytes = part.shard_bytes + text.size();
    const int slot = series.stores->reserve(directory.machine, part, root_folder, retention.kept());
    bytes = series.map(slot, part.bytes, mesh.device()).first(part.bytes);
    serializer.write(bytes.data());
    std::ranges::copy(std::as_bytes(std::span(text)), bytes.data() + part.shard_bytes);
    series.stores->complete(directory.machine, part.name);
  });

  retention.latest = manifest.time;
  if (own.rank == 0) launch::tell_supervisor_progress(manifest.progress());
  if (backs_up) {
    retention.backing_up = manifest.time;
    series.backup_sender.start(directory, all.timeout(), part, root_folder, retention, bytes);
  }
  return true;
}

}  // namespace shardwise::checkpoint
