// Wrong use and lost ranks end in an error that names the cause.
#include <sys/resource.h>

#include <atomic>
#include <cmath>
#include <csignal>

#include "tests/support/ranks.hpp"

namespace shardwise::test {
namespace {

sw_status sum(sw_comm* comm, const Array& array, sw_stream stream = nullptr) {
  const sw_tensor t = array.tensor();
  const sw_status status = sw_all_reduce(t.data, t.data, t.count, t.dtype, SW_OP_SUM, comm, stream);
  return status != SW_OK ? status : sw_comm_wait(comm);
}

using Misuse = std::function<sw_status(const Rank&, sw_comm*, void* data)>;

void expect_mismatch(const std::vector<std::string>& words, const Misuse& misuse) {
  run_staggered({.timeout = kForever}, [&](const Rank& rank, sw_comm* comm) {
    const Values values(200'000, 1);
    const Array array(SW_DEVICE_HOST, SW_F32, values);
    rank.pause();
    EXPECT_TRUE(fails(misuse(rank, comm, array.data()), SW_ERROR_MISMATCH, words));
    EXPECT_TRUE(same(array.read(), values));
    EXPECT_TRUE(fails(sw_barrier(comm, nullptr), SW_ERROR_MISMATCH, words));
    EXPECT_TRUE(fails(sw_comm_check(comm), SW_ERROR_MISMATCH, words));
  });
}

TEST(Mismatch, OfCountsNamesBoth) {
  for (const size_t other : {3, 0, 200'000}) {
    expect_mismatch({"rank 0 called all_reduce(4 x f32, sum)",
                     "rank 1 called all_reduce(" + std::to_string(other) + " x f32, sum)"},
                    [&](const Rank& rank, sw_comm* comm, void* data) {
                      const auto count = rank.pick<size_t>({4, other});
                      return sw_all_reduce(data, data, count, SW_F32, SW_OP_SUM, comm, nullptr);
                    });
  }
}

TEST(Mismatch, OfTypesNamesBoth) {
  expect_mismatch({"4 x f32", "4 x i32"}, [](const Rank& rank, sw_comm* comm, void* data) {
    return sw_all_reduce(data, data, 4, rank.pick({SW_F32, SW_I32}), SW_OP_SUM, comm, nullptr);
  });
}

TEST(Mismatch, OfOperationsNamesBoth) {
  expect_mismatch({"sum", "max"}, [](const Rank& rank, sw_comm* comm, void* data) {
    return sw_all_reduce(data, data, 4, SW_F32, rank.pick({SW_OP_SUM, SW_OP_MAX}), comm, nullptr);
  });
}

TEST(Mismatch, OfCollectivesNamesBoth) {
  expect_mismatch({"rank 0 called all_reduce", "rank 1 called barrier"},
                  [](const Rank& rank, sw_comm* comm, void* data) {
                    if (rank.rank == 1) return sw_barrier(comm, nullptr);
                    return sw_all_reduce(data, data, 4, SW_F32, SW_OP_SUM, comm, nullptr);
                  });
}

TEST(Mismatch, OfRootsNamesBoth) {
  expect_mismatch({"root 0", "root 1"}, [](const Rank& rank, sw_comm* comm, void* data) {
    return sw_broadcast(data, data, 4, SW_F32, rank.rank, comm, nullptr);
  });
}

TEST(Mismatch, OfBarrierNamesNamesBoth) {
  expect_mismatch({"rank 0 called barrier \"save\"", "rank 1 called barrier \"load\""},
                  [](const Rank& rank, sw_comm* comm, void* /*data*/) {
                    sw::check(sw_barrier_named("start", comm, nullptr));
                    return sw_barrier_named(rank.pick({"save", "load"}), comm, nullptr);
                  });
}

TEST(Mismatch, OfOneRankAmongManyReachesAll) {
  for (const int odd : {1, 2, 3}) {
    run_connected({.size = 4, .timeout = kForever}, [&](const Rank& rank, sw_comm* comm) {
      EXPECT_TRUE(fails(sum(comm, Array(rank.device, SW_F32, Values(rank.rank == odd ? 2 : 1))),
                        SW_ERROR_MISMATCH,
                        {"rank " + std::to_string(odd) + " called all_reduce(2 x"}));
    });
  }
}

TEST(Mismatch, OfAllocationsNamesBoth) {
  expect_mismatch({"(100 bytes)", "(200 bytes)"}, [](const Rank& rank, sw_comm* comm, void* data) {
    return sw_comm_alloc(comm, rank.pick({100, 200}), &data);
  });
}

TEST(Mismatch, OfASendAndItsReceiveFailsBothRanks) {
  expect_mismatch({"rank 0 sent 4 x f32", "rank 1 expected 3 x f32"},
                  [](const Rank& rank, sw_comm* comm, void* data) {
                    return rank.rank == 0 ? sw_send(data, 4, SW_F32, 1, comm, nullptr)
                                          : sw_recv(data, 3, SW_F32, 0, comm, nullptr);
                  });
}

TEST(Mismatch, OfNormTypesNamesBoth) {
  expect_mismatch({"p = 2", "p = inf"}, [](const Rank& rank, sw_comm* comm, void* data) {
    const auto list = sw::make_tensor_list(sw::make_context().get(), {{data, 4, SW_F32, 0}});
    double norm = 0;
    return sw_norm(list.get(), rank.pick({2.0, HUGE_VAL}), &norm, comm, nullptr);
  });
}

TEST(Mismatch, OnAStreamSkipsTheWorkBehindItAndFailsThatWorksCommunicator) {
  run_ranks({.timeout = kForever}, [](const Rank& rank) {
    const sw::Comm first = rank.connect();
    const sw::Comm second = rank.connect();
    const sw::HostStream stream = sw::make_host_stream();
    int value = 1;
    sw::check(sw_broadcast(&value, &value, 1, SW_I32, rank.rank, first.get(), stream.get()));
    sw::check(
        sw_stream_enqueue([](void* to) { *static_cast<int*>(to) = 2; }, &value, stream.get()));
    if (rank.rank == 0) sw::check(sw_barrier(second.get(), stream.get()));
    EXPECT_TRUE(fails(sw_stream_wait(stream.get(), INFINITY), SW_ERROR_MISMATCH, {"root 1"}));
    EXPECT_EQ(value, 1);
    EXPECT_EQ(sw_stream_wait(stream.get(), 0), SW_OK);
    EXPECT_TRUE(fails(sw_barrier(second.get(), nullptr), SW_ERROR_MISMATCH, {"rank 0 skipped"}));
  });
}

using LostRank = OnEachDevice;
RUN_ON_EACH_DEVICE(LostRank);

TEST_P(LostRank, IsNamedWithoutWaitingForTheTimeoutIfItIsKilled) {
  run_connected({device(), 3, kNobody, 2, kForever}, [](const Rank& rank, sw_comm* comm) {
    const Array array(rank.device, SW_F32, {1});
    if (rank.rank == 2) raise(SIGKILL);
    EXPECT_TRUE(fails(sum(comm, array), SW_ERROR_PEER, {"rank 2 died"}));
  });
}

TEST_P(LostRank, IsNamedIfItLeaves) {
  run_connected({device(), 3, kNobody, kNobody, kForever}, [](const Rank& rank, sw_comm* comm) {
    if (rank.rank == 2) return;
    EXPECT_TRUE(fails(sum(comm, Array(rank.device, SW_F32, {1})), SW_ERROR_PEER,
                      {"rank 2 destroyed its communicator"}));
  });
}

// How often this thread has gone to sleep.
long naps() {
  rusage usage{};
  getrusage(RUSAGE_THREAD, &usage);
  return usage.ru_nvcsw;
}

TEST_P(LostRank, IsNamedAtTheTimeoutIfItIsStopped) {
  run_connected({device(), 3, kNobody, 2, on_host() ? 2.0 : 8.0},
                [](const Rank& rank, sw_comm* comm) {
                  const Array array(rank.device, SW_F32, {1});
                  if (rank.rank == 2) raise(SIGSTOP);
                  const long before = naps();
                  EXPECT_TRUE(fails(sum(comm, array), SW_ERROR_TIMEOUT, {"rank 2 did not arrive"}));
                  EXPECT_TRUE(!on_host() || naps() > before + 10);
                });
}

TEST_P(LostRank, IsNamedAtTheTimeoutIfItNeverStarts) {
  for (const int absent : {2, 0}) {
    run_ranks({device(), 3, kNobody, kNobody, 2}, [&](const Rank& rank) {
      if (rank.rank == absent) return;
      sw_comm* comm = nullptr;
      const long before = naps();
      EXPECT_TRUE(fails(sw_comm_create(&rank.options, &comm), SW_ERROR_TIMEOUT,
                        {"rank " + std::to_string(absent) + " of 3 did not join"}));
      EXPECT_GT(naps(), before + 10);
    });
  }
}

TEST(LostPeer, IsNoticedThoughAChildThatItForkedLivesOn) {
  const auto is_over = make_visible_to_ranks<std::atomic<bool>>();
  run_connected({.victim = 1, .timeout = kForever}, [&](const Rank& rank, sw_comm* comm) {
    if (rank.rank == 0) {
      int value = 0;
      EXPECT_TRUE(fails(sw_recv(&value, 1, SW_I32, 1, comm, nullptr), SW_ERROR_PEER,
                        {"rank 1 died", "a receive from rank 1"}));
      return;
    }
    if (fork() != 0) raise(SIGKILL);
    alarm(600);
    while (!*is_over) usleep(1000);
    _exit(0);
  });
  *is_over = true;
}

TEST(LostPeer, DoesNotDisturbRanksThatNoLongerNeedIt) {
  run_connected({.size = 3}, [](const Rank& rank, sw_comm* comm) {
    int value = rank.rank;
    if (rank.rank == 2) return;
    if (rank.rank == 1) usleep(200'000);
    sw::check(rank.rank == 1 ? sw_send(&value, 1, SW_I32, 0, comm, nullptr)
                             : sw_recv(&value, 1, SW_I32, 1, comm, nullptr));
    EXPECT_EQ(value, 1);
  });
}

}  // namespace
}  // namespace shardwise::test
