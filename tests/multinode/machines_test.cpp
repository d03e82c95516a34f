// What only a job on several machines, or one with many ranks, can get wrong.
#include <csignal>
#include <numeric>

#include "tests/checkpoint/support.hpp"
#include "tests/support/barrier_hook.hpp"

namespace shardwise::test {
namespace {

Values all_reduce(sw_comm* comm, sw_dtype dtype, const Values& values) {
  const Array array(SW_DEVICE_HOST, dtype, values);
  sw::check(
      sw_all_reduce(array.data(), array.data(), values.size(), dtype, SW_OP_SUM, comm, nullptr));
  return array.read();
}

TEST(Machines, AddTheirOwnRanksInOrderAndThenEachOther) {
  run_staggered({.size = 4, .machines = {0, 1, 0, 1}}, [](const Rank& rank, sw_comm* comm) {
    for (const size_t count : {1, 20'000}) {
      // In rank order this would be 1.
      EXPECT_TRUE(same(all_reduce(comm, SW_F32, Values(count, rank.pick({1e8, 1.0, -1e8, 1.0}))),
                       Values(count, 2)));
      // Rounded on each machine, this would be 256.
      EXPECT_TRUE(same(all_reduce(comm, SW_BF16, Values(count, rank.pick({256, 1, 1, 0}))),
                       Values(count, 258)));
    }
  });
}

// Each number of machines has its own steps in the comparison, and each size its own rounds.
TEST(Machines, GatherAndSumAtEachSizeHoweverManyThereAre) {
  for (const std::vector<int>& machines :
       {std::vector{0, 1}, {0, 1, 1, 2}, {0, 1, 2, 3, 4, 0}, {0, 1, 2, 3, 4, 5, 6}}) {
    const int size = static_cast<int>(machines.size());
    run_connected({.size = size, .machines = machines}, [&](const Rank& rank, sw_comm* comm) {
      const size_t most_carried = 65536 / size / 8 * 2;
      for (const size_t count : {size_t{1}, most_carried, most_carried + 1, size_t{300'001}}) {
        std::vector<int32_t> all(size * count);
        std::vector<int32_t> expected(size * count);
        std::iota(expected.begin(), expected.end(), 0);
        int32_t* own = &all[rank.rank * count];
        std::iota(own, own + count, static_cast<int32_t>(rank.rank * count));
        sw::check(sw_all_gather(own, all.data(), count, SW_I32, comm, nullptr));
        EXPECT_TRUE(all == expected) << count;
        sw::check(
            sw_all_reduce(all.data(), all.data(), all.size(), SW_I32, SW_OP_SUM, comm, nullptr));
        for (int32_t& value : expected) value *= size;
        EXPECT_TRUE(all == expected) << count;
      }
    });
  }
}

// Ranks 3 and 5 both differ, and only some machines hear from either of them directly.
TEST(Machines, AllReportTheFirstThatDiffersAndWriteNothing) {
  for (const size_t usual : {3, 20'000, 100'000}) {
    run_connected(
        {.size = 6, .machines = {0, 1, 2, 3, 4, 5}}, [&](const Rank& rank, sw_comm* comm) {
          std::vector<float> values(rank.pick<size_t>({usual, usual, usual, 50'000, usual, 7}), 1);
          EXPECT_TRUE(fails(sw_all_reduce(values.data(), values.data(), values.size(), SW_F32,
                                          SW_OP_SUM, comm, nullptr),
                            SW_ERROR_MISMATCH,
                            {"rank 0 called all_reduce(" + std::to_string(usual) + " x",
                             "rank 3 called all_reduce(50000 x"}));
          EXPECT_EQ(std::ranges::count(values, 1), values.size());
        });
  }
}

TEST(Machines, GiveTheEngineSixteenBitGradientsSummedAndNotRounded) {
  for (const std::vector<int>& machines : {std::vector{0, 0, 1, 1}, {0, 1, 2, 3}}) {
    run_connected({.size = 4, .machines = machines}, [](const Rank& rank, sw_comm* comm) {
      SmallModel model(rank, 2, {{"w", Values(300)}});
      model.options.wire_dtype = SW_BF16;
      model.create(comm);
      model.backward({Values(300, rank.pick({256, 1, 256, 2}))});
      sw::check(sw_engine_step(model, nullptr, model.stream));
      EXPECT_TRUE(same(model.weights(0), Values(300, -515.0 / 4)));
    });
  }
}

TEST(Machines, SaveACheckpointThatOneProcessLoads) {
  const Scratch folder;
  run_connected({.size = 3, .machines = {0, 1, 1}}, [&](const Rank& rank, sw_comm* comm) {
    SmallModel model(rank, 3, {{"w", random_values(1, 500, SW_F32)}});
    model.create(comm);
    sw::check(sw_checkpoint_save(model, folder.c_str(), nullptr, model.stream));
  });
  run_connected({.size = 1}, [&](const Rank& rank, sw_comm* comm) {
    SmallModel model(rank, 0, {{"w", Values(500)}});
    model.create(comm);
    sw::check(sw_checkpoint_load(model, folder.c_str(), nullptr, nullptr, model.stream));
    EXPECT_TRUE(same(model.weights(0), random_values(1, 500, SW_F32)));
  });
}

TEST(Machines, NameTheDeadRankWhereverItIs) {
  for (const int victim : {0, 1, 2, 3, 4}) {
    run_connected({.size = 5, .victim = victim, .timeout = 1e6, .machines = {0, 0, 1, 1, 2}},
                  [&](const Rank& rank, sw_comm* comm) {
                    sw::check(sw_barrier(comm, nullptr));
                    if (rank.rank == victim) usleep(50'000), raise(SIGKILL);
                    EXPECT_TRUE(fails(sw_barrier(comm, nullptr), SW_ERROR_PEER,
                                      {"rank " + std::to_string(victim) + " died"}));
                  });
  }
}

TEST(Machines, NameADeadRankWhoseNeighbourIsBusy) {
  const auto has_failed = make_visible_to_ranks<std::atomic<bool>>();
  run_connected({.size = 3, .victim = 2, .timeout = 1e6, .machines = {0, 1, 1}},
                [&](const Rank& rank, sw_comm* comm) {
                  if (rank.rank == 2) raise(SIGKILL);
                  while (rank.rank == 1 && !*has_failed) usleep(1000);
                  EXPECT_TRUE(fails(sw_barrier(comm, nullptr), SW_ERROR_PEER, {"rank 2 died"}));
                  *has_failed = true;
                });
}

// Rank 3's neighbour waits for it, and the others for that neighbour or for each other.
TEST(Machines, NameARankThatStopsInTheMiddleOfACall) {
  run_connected(
      {.size = 4, .victim = 3, .timeout = 3, .machines = {0, 0, 1, 1}},
      [](const Rank& rank, sw_comm* comm) {
        if (rank.rank == 3) after_barrier = [] { raise(SIGSTOP); };
        std::vector<float> values(100'000);
        EXPECT_TRUE(fails(sw_all_reduce(values.data(), values.data(), values.size(), SW_F32,
                                        SW_OP_SUM, comm, nullptr),
                          SW_ERROR_TIMEOUT, {"rank 3 did not arrive", "no answer from rank 3"}));
      });
}

TEST(Machines, TellEveryRankWhyOneCannotStart) {
  for (const int unable : {0, 2}) {
    run_ranks({.size = 3, .timeout = 1e6, .machines = {0, 1, 1}}, [&](const Rank& rank) {
      if (rank.rank == unable) setenv("SHARDWISE_THREADS", "many", 1);
      sw_comm* comm = nullptr;
      EXPECT_TRUE(fails(sw_comm_create(&rank.options, &comm), SW_ERROR_ARGUMENT,
                        {"on rank " + std::to_string(unable), "SHARDWISE_THREADS"}));
    });
  }
}

TEST(Machines, DoNotJoinARankWithAnotherToken) {
  run_ranks({.timeout = 1, .machines = {0, 1}}, [](const Rank& rank) {
    setenv("SHARDWISE_TOKEN", rank.pick({"one", "another"}), 1);
    sw_comm* comm = nullptr;
    EXPECT_TRUE(fails(sw_comm_create(&rank.options, &comm), SW_ERROR_TIMEOUT,
                      {rank.pick({"rank 1 of 2 did not join", "SHARDWISE_TOKEN"})}));
  });
}

TEST(Machines, AreRefusedIfOnlySharedMemoryIsAllowed) {
  run_ranks({.machines = {0, 1}}, [](const Rank& rank) {
    setenv("SHARDWISE_TRANSPORT", "shm", 1);
    sw_comm* comm = nullptr;
    EXPECT_TRUE(
        fails(sw_comm_create(&rank.options, &comm), SW_ERROR_UNAVAILABLE, {"spans machines"}));
  });
}

size_t count_of(const char* folder) { return std::distance(fs::directory_iterator(folder), {}); }

TEST(ManyRanks, StartAndFinishAStepWithFewThreadsAndDescriptorsEach) {
  for (const int machines : {1, 4}) {
    Job job{.size = 64};
    for (int rank = 0; machines > 1 && rank < job.size; ++rank) job.machines.push_back(rank / 16);
    run_ranks(job, [](const Rank& rank) {
      const size_t inherited = count_of("/proc/self/fd");
      const sw::Comm comm = rank.connect();
      SmallModel model(rank, 3, {{"w", Values(5000)}});
      model.create(comm.get());
      model.backward({Values(5000, rank.rank)});
      sw::check(sw_engine_step(model, nullptr, model.stream));
      EXPECT_TRUE(same(model.weights(0), Values(5000, -31.5)));
      EXPECT_LT(count_of("/proc/self/fd") - inherited, 32);
      EXPECT_LT(count_of("/proc/self/task"), 8);
    });
  }
}

}  // namespace
}  // namespace shardwise::test
