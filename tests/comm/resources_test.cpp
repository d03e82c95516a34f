// What shared memory takes from the machine, and messages as large as the machine allows.
#include <fcntl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>

#include <csignal>
#include <cstring>
#include <filesystem>
#include <fstream>

#include "tests/support/ranks.hpp"

namespace shardwise::test {
namespace {

namespace fs = std::filesystem;

size_t segment_bytes() {
  for (const fs::directory_entry& entry : fs::directory_iterator("/proc/self/fd")) {
    struct stat file {};
    if (fs::read_symlink(entry).string().starts_with("/memfd:shardwise") &&
        stat(entry.path().c_str(), &file) == 0) {
      return file.st_blocks * 512;
    }
  }
  throw std::runtime_error("this process has no segment");
}

void expect_large_all_reduce_in_fixed_memory() {
  run_connected({.size = 8}, [](const Rank& /*rank*/, sw_comm* comm) {
    const size_t before = segment_bytes();
    std::vector<float> values(64 << 20, 1);
    sw::check(sw_all_reduce(values.data(), values.data(), values.size(), SW_F32, SW_OP_SUM, comm,
                            nullptr));
    EXPECT_EQ(std::count(values.begin(), values.end(), 8), values.size());
    EXPECT_EQ(segment_bytes(), before);
    EXPECT_LT(before, 64 << 20);
  });
}

TEST(SharedMemory, DoesNotGrowWithTheMessage) { expect_large_all_reduce_in_fixed_memory(); }

TEST(SharedMemory, NeedsNoRoomInDevShm) {
  const bool ran = with_private_folders("size=1m", [] {
    std::ofstream("/dev/shm/filler") << std::string(2 << 20, 'x');
    ASSERT_EQ(fs::space("/dev/shm").available, 0);
    expect_large_all_reduce_in_fixed_memory();
  });
  if (!ran) GTEST_SKIP() << "needs the right to make a mount namespace";
}

TEST(SharedMemory, LeavesNothingBehindWhenEveryRankIsKilled) {
  const bool ran = with_private_folders("size=64m", [] {
    // The ranks are children of this one, which outlives them to run the same job again.
    const std::string job = "killed " + std::to_string(getpid());
    const auto run = [&](Rank rank, bool is_killed) {
      rank.options.job = job.c_str();
      const sw::Comm comm = rank.connect();
      void* memory = nullptr;
      sw::check(sw_comm_alloc(comm.get(), 1 << 20, &memory));
      if (!is_killed) return sw::check(sw_barrier(comm.get(), nullptr));
      signal(SIGALRM, [](int) { raise(SIGKILL); });
      ualarm(50'000, 0);
      while (true) sw_all_reduce(memory, memory, 1 << 20, SW_U8, SW_OP_SUM, comm.get(), nullptr);
    };
    run_ranks({}, [&](const Rank& rank) {
      if (fork() == 0) run(rank, true);
      int status = 0;
      wait(&status);
      EXPECT_EQ(status, SIGKILL);
    });
    EXPECT_TRUE(fs::is_empty("/dev/shm"));
    EXPECT_TRUE(fs::is_empty("/tmp"));
    run_ranks({}, [&](const Rank& rank) { run(rank, false); });
  });
  if (!ran) GTEST_SKIP() << "needs the right to make a mount namespace";
}

TEST(SharedMemory, ReturnsFreedMemoryAndReportsOneRanksShortageToAll) {
  run_connected({}, [](const Rank& rank, sw_comm* comm) {
    const size_t before = segment_bytes();
    void* memory = nullptr;
    sw::check(sw_comm_alloc(comm, 8 << 20, &memory));
    EXPECT_GE(segment_bytes(), before + (16 << 20));
    sw::check(sw_comm_free(comm, memory));

    rlimit limit{};
    getrlimit(RLIMIT_FSIZE, &limit);
    const rlimit small{1 << 20, limit.rlim_max};
    if (rank.rank == 1) setrlimit(RLIMIT_FSIZE, &small);
    const sw_status status = sw_comm_alloc(comm, 8 << 20, &memory);
    setrlimit(RLIMIT_FSIZE, &limit);
    EXPECT_TRUE(fails(status, SW_ERROR_MEMORY, {"on rank 1", "bytes"}));
    sw::check(sw_barrier(comm, nullptr));
    EXPECT_LT(segment_bytes(), before + (4 << 20));
    sw::check(sw_barrier(comm, nullptr));
  });
}

constexpr size_t kHugeCount = (size_t{1} << 31) + 8;

std::shared_ptr<uint8_t> map_bytes(size_t count) {
  void* data = mmap(nullptr, count, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  madvise(data, count, MADV_HUGEPAGE);
  return {static_cast<uint8_t*>(data), [count](void* old) { munmap(old, count); }};
}

bool all_are(const uint8_t* data, size_t count, uint8_t value) {
  return data[0] == value && std::memcmp(data, data + 1, count - 1) == 0;
}

bool has_memory_for(size_t bytes) {
  return static_cast<size_t>(sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE)) > bytes * 3 / 2;
}

TEST(HugeCounts, PassThroughCollectives) {
  if (!has_memory_for(4 * kHugeCount)) GTEST_SKIP() << "needs 12 GiB of memory";
  run_connected({}, [](const Rank& rank, sw_comm* comm) {
    const auto memory = map_bytes(2 * kHugeCount);
    uint8_t* whole = memory.get();
    uint8_t* own = whole + rank.rank * kHugeCount;
    std::memset(whole, 1, 2 * kHugeCount);
    // All of a slice but its last byte has one value. That byte shows an offset that has wrapped.
    const auto expect = [&](int slice, int value, int last) {
      EXPECT_TRUE(all_are(whole + slice * kHugeCount, kHugeCount - 1, value));
      EXPECT_EQ(whole[(slice + 1) * kHugeCount - 1], last);
    };
    whole[kHugeCount - 1] = 10 + rank.rank;
    whole[2 * kHugeCount - 1] = 20 + rank.rank;
    sw::check(sw_reduce_scatter(whole, own, kHugeCount, SW_U8, SW_OP_SUM, comm, nullptr));
    expect(rank.rank, 2, rank.pick({21, 41}));
    sw::check(sw_all_gather(own, whole, kHugeCount, SW_U8, comm, nullptr));
    expect(0, 2, 21);
    sw::check(sw_all_reduce(whole, whole, kHugeCount, SW_U8, SW_OP_SUM, comm, nullptr));
    expect(0, 4, 42);
    expect(1, 2, 41);
  });
}

TEST(HugeCounts, PassThroughFlatten) {
  if (!has_memory_for(2 * kHugeCount)) GTEST_SKIP() << "needs 6 GiB of memory";
  const auto large = map_bytes(kHugeCount);
  const auto flat = map_bytes(kHugeCount + 1);
  std::memset(large.get(), 1, kHugeCount);
  large.get()[kHugeCount - 1] = 5;
  uint8_t last = 7;
  const auto list = sw::make_tensor_list(
      sw::make_context().get(), {{large.get(), kHugeCount, SW_U8, 0}, {&last, 1, SW_U8, 0}}, 1);
  sw::check(sw_flatten(list.get(), flat.get(), SW_U8, 1, 0, nullptr));
  EXPECT_EQ(std::memcmp(flat.get(), large.get(), kHugeCount), 0);
  EXPECT_EQ(flat.get()[kHugeCount], 7);
}

}  // namespace
}  // namespace shardwise::test
