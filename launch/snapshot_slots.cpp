#include "launch/snapshot_slots.hpp"

#include <sys/mman.h>
#include <sys/stat.h>

#include <algorithm>

#include "core/host/fork.hpp"

namespace shardwise::launch {
namespace {

// Blobs and manifests vary a little in size, and a rank must map a slot again when that grows.
constexpr size_t kSpareBytes = size_t{64} << 10;
// The unit of st_blocks.
constexpr size_t kStatBlockBytes = 512;

struct stat status_of(const Descriptor& file) {
  struct stat status {};
  if (fstat(file.get(), &status) != 0) fail_system("measure a snapshot");
  return status;
}

void write_at(const Descriptor& file, uint64_t offset, std::string_view bytes) {
  errno = ENOSPC;  // A short write sets none.
  if (pwrite(file.get(), bytes.data(), bytes.size(), offset) != std::ssize(bytes)) {
    fail_system("hold a snapshot");
  }
}

size_t mebibytes(size_t bytes) { return (bytes + (1 << 20) - 1) >> 20; }

}  // namespace

SnapshotSlots::Slot::Slot() : file(memfd_create("shardwise snapshot", MFD_CLOEXEC)) {
  if (!file) fail_system("make room for a snapshot");
  close_in_children(file.get());
}

SnapshotSlots::Slot::~Slot() { stop_closing_in_children(file.get()); }

net::Frame SnapshotSlots::serve(const net::Frame& request) {
  try {
    return {.type = kAnswer, .body = answer(request)};
  } catch (const std::exception&) {
    const Error error = as_error(std::current_exception());
    return net::Frame::of(kRefusal, error.status(), error.what());
  }
}

bool SnapshotSlots::holds_snapshots() {
  const std::lock_guard lock(mutex_);
  return std::ranges::count(slots_, Slot::kWhole, &Slot::state) > 0;
}

void SnapshotSlots::note_layout(const std::vector<Member>& members) {
  const std::lock_guard lock(mutex_);
  if (std::exchange(layout_, members) == members) return;
  slots_.remove_if([](const Slot& slot) { return slot.state != Slot::kWhole; });
  for (Slot& slot : slots_) slot.is_of_old_layout = true;
}

std::string SnapshotSlots::answer(const net::Frame& request) {
  const std::lock_guard lock(mutex_);
  net::Unpacker in(request.body);
  std::string reply;
  if (request.type == kList) {
    for (const Slot& slot : slots_) {
      if (slot.state == Slot::kWhole) reply += net::pack(slot.part, slot.folder);
    }
    return reply;
  }
  if (request.type == kReserve) {
    const auto part = PartInfo::parse(in);
    const std::string_view folder = in.text();
    return net::pack(reserve(part, folder, in.list<int64_t>()));
  }
  const auto name = in.take<PartName>();
  if (request.type == kFind) {
    const Slot* slot = find(name, Slot::kWhole);
    if (slot != nullptr) reply = net::pack(slot->part, slot->file.get());
  } else if (request.type == kComplete) {
    checked_range(name, Slot::kReserved, 0, 0).state = Slot::kWhole;
  } else if (request.type == kWrite) {
    const auto offset = in.take<uint64_t>();
    const std::string_view bytes = in.text();
    write_at(checked_range(name, Slot::kReserved, offset, bytes.size()).file,
             kSlotHeaderBytes + offset, bytes);
  } else {
    require(request.type == kRead, "the request is unknown");
    const auto offset = in.take<uint64_t>();
    const auto length = in.take<uint64_t>();
    const Slot& slot = checked_range(name, Slot::kWhole, offset, length);
    reply.resize(length);
    if (pread(slot.file.get(), reply.data(), length, kSlotHeaderBytes + offset) < 0) {
      fail_system("read a snapshot");
    }
  }
  return reply;
}

// A backup may be asked for after later snapshots have been taken here, so only what is earlier
// than `part` is freed.
int SnapshotSlots::reserve(const PartInfo& part, std::string_view folder,
                           const std::vector<int64_t>& kept) {
  for (Slot& slot : slots_) {
    const PartName& name = slot.part.name;
    const bool is_outdated = name.series == part.name.series && name.time < part.name.time &&
                             std::ranges::count(kept, name.time) == 0;
    if (is_outdated || name == part.name) slot.state = Slot::kFree;
  }
  slots_.remove_if([](const Slot& s) { return s.state == Slot::kFree && s.is_of_old_layout; });
  const auto reusable = std::ranges::find_if(slots_, [&](const Slot& slot) {
    return slot.state == Slot::kFree && slot.part.name.series == part.name.series &&
           slot.part.name.rank == part.name.rank;
  });
  Slot& slot = reusable != slots_.end() ? *reusable : slots_.emplace_back();
  slot.part = part;
  slot.folder = folder;
  grow(slot, part);
  write_at(slot.file, 0, net::pack(part.name));
  slot.state = Slot::kReserved;
  return slot.file.get();
}

// Linux would grant any size, and later kill some process for it. So this compares the size with
// the memory that is free, less what other slots have been promised and have yet to touch.
void SnapshotSlots::grow(Slot& slot, const PartInfo& part) const {
  const auto size = static_cast<size_t>(status_of(slot.file).st_size);
  if (size >= kSlotHeaderBytes && part.bytes <= size - kSlotHeaderBytes) return;
  size_t available = measure_memory_();
  for (const Slot& each : slots_) {
    const struct stat status = status_of(each.file);
    const size_t touched = std::min<size_t>(status.st_size, status.st_blocks * kStatBlockBytes);
    available -= std::min<size_t>(available, status.st_size - touched);
  }
  const std::string needs = cat("rank ", part.name.rank, "'s part of the snapshot needs ",
                                mebibytes(part.bytes), " MiB on machine ", machine_);
  if (part.bytes > available + size) {
    fail(Status::kMemory, needs, ", where only ", available >> 20, " MiB of host memory are free. ",
         "`shardwise plan` shows how much snapshots take.");
  }
  if (ftruncate(slot.file.get(), kSlotHeaderBytes + part.bytes + kSpareBytes) == 0) return;
  if (errno == EFBIG) fail(Status::kMemory, needs, ", which is more than `ulimit -f` allows");
  fail_system("make room for a snapshot");
}

SnapshotSlots::Slot* SnapshotSlots::find(const PartName& name, Slot::State state) {
  const auto found = std::ranges::find_if(
      slots_, [&](const Slot& slot) { return slot.state == state && slot.part.name == name; });
  return found != slots_.end() ? &*found : nullptr;
}

SnapshotSlots::Slot& SnapshotSlots::checked_range(const PartName& name, Slot::State state,
                                                  uint64_t offset, uint64_t length) {
  Slot* slot = find(name, state);
  if (slot == nullptr) fail(Status::kFile, "later snapshots have replaced this one");
  require(length <= kMaxTransferBytes && offset <= slot->part.bytes &&
              length <= slot->part.bytes - offset,
          "the range is outside the part");
  return *slot;
}

}  // namespace shardwise::launch
