// The shared segment's pages, mappings and locks, and the heap inside it.
#include "comm/shm/segment.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include "core/host/cores.hpp"
#include "core/host/pages.hpp"

namespace shardwise::shm {
namespace {

// The unit of allocation: a multiple of the page size of every machine.
constexpr size_t kPage = size_t{64} << 10;

flock lock_on(int rank) {
  flock lock{};
  lock.l_type = F_WRLCK;
  lock.l_whence = SEEK_SET;
  lock.l_start = rank;
  lock.l_len = 1;
  return lock;
}

}  // namespace

Segment Segment::create() {
  Descriptor file(memfd_create("shardwise", MFD_CLOEXEC));
  if (!file) fail_system("create shared memory");
  return Segment(std::move(file));
}

void Segment::commit(size_t offset, size_t bytes) const {
  rlimit limit{};
  if (getrlimit(RLIMIT_FSIZE, &limit) == 0 && offset + bytes > limit.rlim_cur) {
    fail(Status::kMemory, "shared memory needs a file of ", offset + bytes,
         " bytes, but `ulimit -f` allows ", limit.rlim_cur);
  }
  // In steps, because a signal undoes the whole of a call, and a profiler sends them often.
  constexpr size_t kStep = size_t{2} << 20;
  for (size_t done = 0; done < bytes;) {
    const size_t step = std::min(kStep, bytes - done);
    if (fallocate(fd(), 0, static_cast<off_t>(offset + done), static_cast<off_t>(step)) == 0) {
      done += step;
    } else if (const int code = errno; code != EINTR) {
      decommit(offset, done);
      errno = code;
      fail_system(cat("get ", bytes, " bytes of shared memory"));
    }
  }
}

void Segment::decommit(size_t offset, size_t bytes) const {
  fallocate(fd(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, static_cast<off_t>(offset),
            static_cast<off_t>(bytes));
}

Memory Segment::map(size_t offset, size_t bytes, Writes writes) const {
  // A huge page needs an address that is aligned as its offset is.
  const size_t room = bytes + kHugePage;
  void* base = mmap(nullptr, room, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (base == MAP_FAILED) fail_system(cat("map ", bytes, " bytes of shared memory"));
  Owner data(element(base, (offset - reinterpret_cast<uintptr_t>(base)) % kHugePage, Dtype::kU8),
             [base, room](void* /*data*/) { munmap(base, room); });
  const int sharing = writes == Writes::kShared ? MAP_SHARED : MAP_PRIVATE | MAP_NORESERVE;
  if (mmap(data.get(), bytes, PROT_READ | PROT_WRITE, sharing | MAP_FIXED, fd(),
           static_cast<off_t>(offset)) == MAP_FAILED) {
    fail_system(cat("map ", bytes, " bytes of shared memory"));
  }
  madvise(data.get(), bytes, MADV_HUGEPAGE);
  return {std::move(data), bytes};
}

// The file is first made to reach each huge page, so that a shortage is an error.
void Segment::ask_for_huge_pages(std::byte* data, size_t offset, size_t bytes) const {
  const size_t first = round_up(offset, kHugePage);
  const size_t end = (offset + bytes) / kHugePage * kHugePage;
  for (size_t page = first; page < end; page += kHugePage) commit(page, 1);
  if (first < end) take_shared_huge_pages({data + (first - offset), end - first});
}

bool Segment::lock_rank(int rank) const {
  flock lock = lock_on(rank);
  if (fcntl(fd(), F_SETLK, &lock) == 0) return true;
  if (errno != EAGAIN && errno != EACCES) fail_system("lock shared memory");
  return false;
}

bool Segment::is_locked_by_another(int rank) const {
  flock lock = lock_on(rank);
  if (fcntl(fd(), F_GETLK, &lock) != 0) fail_system("test a lock on shared memory");
  return lock.l_type != F_UNLCK;
}

Memory Heap::allocate(size_t bytes) {
  // The kernel would grant it page by page, and then kill some process.
  if (bytes > machine_memory() / size_) {
    fail(Status::kMemory, size_, " ranks cannot have ", bytes, " bytes each on a machine with ",
         machine_memory());
  }
  // An odd number of pages: addresses that differ only in high bits evict each other from L1.
  const size_t part_bytes = (divide_up(bytes, kPage) | 1) * kPage;
  const size_t offset = round_up(end_, kPage);
  end_ = offset + part_bytes * size_;  // Before anything that may fail on one rank alone.
  const SharedMemory mapping(segment_.map(offset, part_bytes * size_));
  std::byte* own = mapping.data() + rank_ * part_bytes;
  segment_.ask_for_huge_pages(own, offset + rank_ * part_bytes, part_bytes);
  segment_.commit(offset + rank_ * part_bytes, part_bytes);
  Memory part = mapping.part(rank_ * part_bytes, bytes);
  blocks_.push_back({offset, part_bytes, mapping});
  return part;
}

Memory Heap::map_privately(const void* part) const {
  const Block* block = find(part);
  return segment_.map(block->offset, block->mapping.bytes(), Segment::Writes::kPrivate);
}

void Heap::discard(const void* part) {
  const Block* block = find(part);
  segment_.decommit(block->offset + rank_ * block->part_bytes, block->part_bytes);
  blocks_.erase(blocks_.begin() + (block - blocks_.data()));
}

const Heap::Block* Heap::find(const void* data) const {
  for (const Block& block : blocks_) {
    if (overlap({data, 1}, {block.mapping.data(), block.mapping.bytes()})) return &block;
  }
  return nullptr;
}

int64_t Heap::offset_of(const void* data, size_t bytes) const {
  const Block* block = find(data);
  if (block == nullptr) return kNotShared;
  const size_t within = static_cast<const std::byte*>(data) - block->mapping.data();
  const bool fits = within + bytes <= (rank_ + 1) * block->part_bytes;
  return fits ? static_cast<int64_t>(block->offset + within) : kNotShared;
}

std::byte* Heap::address_of(int64_t offset) const {
  for (const Block& block : blocks_) {
    const size_t within = offset - block.offset;
    if (within < block.mapping.bytes()) return block.mapping.data() + within;
  }
  return nullptr;
}

std::byte* Heap::counterpart(const void* data, int rank) const {
  const Block* block = find(data);
  const size_t within = static_cast<const std::byte*>(data) - block->mapping.data();
  return block->mapping.data() + within % block->part_bytes + rank * block->part_bytes;
}

}  // namespace shardwise::shm
