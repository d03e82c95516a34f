// What UCX could do to a process, and must not. Its ranks are on loopback.
#include <sys/resource.h>
#include <sys/wait.h>

#include <csignal>
#include <filesystem>
#include <thread>

#include "tests/support/ranks.hpp"

namespace shardwise::test {
namespace {

void run_over_ucx(int size, const std::function<void(const Rank&)>& body) {
  run_ranks({.size = size, .machines = std::vector<int>(size)}, [&](const Rank& rank) {
    setenv("SHARDWISE_TRANSPORT", "ucx", 1);
    body(rank);
  });
}

void expect_sum_of_ones(sw_comm* comm, size_t count) {
  std::vector<float> values(count, 1);
  sw::check(sw_all_reduce(values.data(), values.data(), count, SW_F32, SW_OP_SUM, comm, nullptr));
  EXPECT_EQ(std::ranges::count(values, sw_comm_size(comm)), count);
}

// A thread that has been joined is listed for a moment longer.
bool comes_to_have_threads(std::ptrdiff_t expected) {
  for (int attempt = 0; attempt < 5000; ++attempt, usleep(1000)) {
    if (std::distance(std::filesystem::directory_iterator("/proc/self/task"), {}) == expected) {
      return true;
    }
  }
  return false;
}

TEST(Ucx, ReplacesSharedMemoryIfAskedAndSaysSo) {
  run_over_ucx(3, [](const Rank& rank) {
    setenv("SHARDWISE_LOG", "info", 1);
    testing::internal::CaptureStderr();
    const sw::Comm comm = rank.connect();
    const std::string log = testing::internal::GetCapturedStderr();
    EXPECT_NE(log.find("over ucx, with 1 on its machine"), std::string::npos) << log;
    expect_sum_of_ones(comm.get(), 1'000'000);
  });
}

TEST(Ucx, LeavesTheProgramItsSignals) {
  run_over_ucx(2, [](const Rank& rank) {
    signal(SIGHUP, SIG_IGN);
    signal(SIGSEGV, SIG_DFL);
    const sw::Comm comm = rank.connect();
    EXPECT_EQ(signal(SIGHUP, SIG_DFL), SIG_IGN);
    EXPECT_EQ(signal(SIGSEGV, SIG_DFL), SIG_DFL);
  });
}

// Besides the main thread there are the network thread, the progress thread and UCX's own.
TEST(Ucx, HasTheSameThreadsForAnyNumberOfCommunicatorsAndNoneAfterThem) {
  run_over_ucx(2, [](const Rank& rank) {
    setenv("SHARDWISE_THREADS", "1", 1);
    for (int again = 0; again < 2; ++again) {
      std::vector<sw::Comm> comms(5);
      for (sw::Comm& comm : comms) comm = rank.connect();
      for (const sw::Comm& comm : comms) expect_sum_of_ones(comm.get(), 100'000);
      EXPECT_TRUE(comes_to_have_threads(4));
      comms.clear();
      EXPECT_TRUE(comes_to_have_threads(1));
    }
  });
}

TEST(Ucx, ServesSeveralThreadsAtOnce) {
  run_over_ucx(2, [](const Rank& rank) {
    std::vector<sw::Comm> comms(3);
    for (sw::Comm& comm : comms) comm = rank.connect();
    std::vector<std::jthread> threads;
    threads.reserve(comms.size());
    for (const sw::Comm& comm : comms) {
      threads.emplace_back([&] {
        for (size_t count = 1; count < 1'000'000; count *= 3) {
          if (rank.rank == 1) usleep(1000);
          expect_sum_of_ones(comm.get(), count);
        }
      });
    }
  });
}

// Rank 0 counts how often its thread goes to sleep, which one that spins or yields never does.
TEST(Ucx, LetsAWaitingRankSleep) {
  run_over_ucx(2, [](const Rank& rank) {
    const sw::Comm comm = rank.connect();
    if (rank.rank == 1) usleep(300'000);
    rusage before{};
    rusage after{};
    getrusage(RUSAGE_THREAD, &before);
    sw::check(sw_barrier(comm.get(), nullptr));
    getrusage(RUSAGE_THREAD, &after);
    EXPECT_TRUE(rank.rank == 1 || after.ru_nvcsw > before.ru_nvcsw);
  });
}

TEST(Ucx, DeliversAllOfARankThatEndsRightAfterItsCall) {
  for (const bool runs_handlers : {true, false}) {
    run_over_ucx(2, [&](const Rank& rank) {
      const sw::Comm comm = rank.connect();
      std::vector<char> bytes(20 << 20, rank.pick<char>({7, 0}));
      sw::check(
          sw_broadcast(bytes.data(), bytes.data(), bytes.size(), SW_U8, 0, comm.get(), nullptr));
      if (rank.rank == 0 && runs_handlers) exit(0);
      if (rank.rank == 0) _exit(0);
      EXPECT_EQ(std::ranges::count(bytes, 7), bytes.size());
    });
  }
}

TEST(Ucx, PrintsNothingAndServesANewCommunicatorAfterAFailure) {
  run_over_ucx(2, [](const Rank& rank) {
    testing::internal::CaptureStdout();
    sw::Comm lasting = rank.connect();
    sw::Comm comm = rank.connect();
    std::vector<float> values(rank.pick({200'000, 300'000}));
    const sw_status status = sw_all_reduce(values.data(), values.data(), values.size(), SW_F32,
                                           SW_OP_SUM, comm.get(), nullptr);
    comm.reset();
    expect_sum_of_ones(rank.connect().get(), 200'000);
    lasting.reset();
    EXPECT_EQ(testing::internal::GetCapturedStdout(), "");
    EXPECT_EQ(status, SW_ERROR_MISMATCH);
  });
}

TEST(Ucx, IsRefusedInAChildOfAProcessThatUsesItAndGoesOnInTheParent) {
  run_over_ucx(2, [](const Rank& rank) {
    const sw::Comm comm = rank.connect();
    std::fflush(nullptr);
    const pid_t child = fork();
    if (child == 0) {
      sw_comm* own = nullptr;
      exit(fails(sw_comm_create(&rank.options, &own), SW_ERROR_UNAVAILABLE, {"forked"}) ? 0 : 1);
    }
    int status = -1;
    waitpid(child, &status, 0);
    EXPECT_EQ(status, 0);
    expect_sum_of_ones(comm.get(), 100'000);
  });
}

}  // namespace
}  // namespace shardwise::test
