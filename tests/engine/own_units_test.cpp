// Stage 3, when the ranks call different units.
#include "tests/engine/small_model.hpp"

namespace shardwise::test {
namespace {

using Units = std::vector<size_t>;

class OwnUnits : public EngineTest {
 protected:
  static constexpr size_t kLength = 256;

  static std::vector<SmallParam> layers(sw_dtype dtype = SW_F32) {
    std::vector<SmallParam> params;
    for (const char* name : {"a", "b", "c", "d", "e", "f"}) {
      params.push_back({name, Values(kLength, static_cast<double>(params.size())), {}, dtype});
    }
    return params;
  }
  // A pass in which each call of a unit has a gradient of 1.
  static void pass(const SmallModel& model, const Units& units) {
    for (const size_t unit : units) model.weights(unit);
    for (const size_t unit : Units(units.rbegin(), units.rend())) {
      model.acquire(unit, SW_BACKWARD);
      model.give(unit, Values(kLength, 1));
      model.release(unit, SW_BACKWARD);
    }
    sw::check(sw_engine_backward_end(model, model.stream));
  }
  static uint64_t reductions_in(const SmallModel& model, const Units& units) {
    const uint64_t before = model.phase(SW_PHASE_REDUCE).count;
    pass(model, units);
    return model.phase(SW_PHASE_REDUCE).count - before;
  }
  static bool needs_agreement() { return !on_host() && test_machines() > 0; }

  // Runs two ranks whose GPUs can gather only through NCCL.
  static void over_nccl(const std::function<void(const Rank&, sw_comm*, SmallModel&)>& body) {
    run_ranks({device()}, [&](const Rank& rank) {
      setenv("SHARDWISE_TRANSPORT", "nccl", 1);
      setenv("NCCL_P2P_DISABLE", "1", 1);
      const sw::Comm comm = rank.connect();
      SmallModel model(rank, 3, layers());
      model.options.prefetch = 0;
      model.create(comm.get());
      body(rank, comm.get(), model);
    });
  }
};
RUN_ON_EACH_DEVICE(OwnUnits);

TEST_P(OwnUnits, LetOneRankEvaluateWhileTheOthersWaitElsewhere) {
  if (needs_agreement()) GTEST_SKIP() << "NCCL gathers between machines";
  run_connected({device(), 3}, [](const Rank& rank, sw_comm* comm) {
    SmallModel model(rank, 3, layers());
    model.create(comm);
    for (int step = 1; step <= 2; ++step) {
      pass(model, {0, 1, 2, 3, 4, 5});
      model.step();
      for (size_t unit = 0; rank.rank == step && unit < 3; ++unit) {
        EXPECT_TRUE(same(model.weights(unit), Values(kLength, static_cast<double>(unit) - step)));
      }
      sw::check(sw_barrier(comm, nullptr));
      sw::check(sw_comm_wait(comm));
    }
  });
}

TEST_P(OwnUnits, ThatAreSkippedTakeNoMemoryAndNoFurtherReduction) {
  if (needs_agreement()) GTEST_SKIP() << "NCCL gathers between machines";
  run_staggered({device()}, [](const Rank& rank, sw_comm* comm) {
    SmallModel model(rank, 3, layers());
    model.create(comm);
    const size_t buffers = model.memory().buffers;
    EXPECT_EQ(reductions_in(model, rank.pick<Units>({{0, 1, 2}, {0, 3, 5}})), 6);
    EXPECT_EQ(model.memory().buffers, buffers);
    model.step();
    const Values expected = {-1, 0.5, 1.5, 2.5, 4, 4.5};
    for (size_t unit = 0; unit < 6; ++unit) {
      EXPECT_TRUE(same(model.weights(unit), Values(kLength, expected[unit])));
    }
  });
}

TEST_P(OwnUnits, ComeToBeReducedInTheOrderThatThePassesHave) {
  run_connected({device()}, [](const Rank& rank, sw_comm* comm) {
    SmallModel model(rank, 3, layers());
    model.create(comm);
    const size_t buffers = model.memory().buffers;
    const Units odd = {5, 0, 1, 2, 1, 3, 4};
    pass(model, odd);
    EXPECT_EQ(reductions_in(model, odd), 7);
    EXPECT_EQ(model.memory().buffers, buffers);
    for (int idle = 0; idle < 4; ++idle) EXPECT_EQ(reductions_in(model, {0, 1}), 7);
    EXPECT_EQ(reductions_in(model, {0, 1}), 2);
    model.step();
    EXPECT_TRUE(same(model.weights(1), Values(kLength, 1 - 2 * 2 - 5)));
  });
}

TEST_P(OwnUnits, ThatAreCalledHundredsOfTimesAreSummedInFp32) {
  run_connected({device(), 1}, [](const Rank& rank, sw_comm* comm) {
    SmallModel model(rank, 3, layers(SW_BF16));
    model.create(comm);
    Units units(300, 0);
    units.insert(units.begin(), 1);
    pass(model, units);
    model.step();
    // The sum is rounded once, for the wire. In bf16 it would have stopped at 256.
    EXPECT_NEAR(model.tensor(0, "master").back(), -300, 1);
  });
}

// The units have one size, since the simulator allows no other mismatch.
TEST_P(OwnUnits, AreAnErrorWhereNcclGathers) {
  if (on_host()) GTEST_SKIP() << "hosts need no agreement";
  over_nccl([](const Rank& rank, sw_comm* /*comm*/, SmallModel& model) {
    sw_status status = sw_engine_acquire(model, rank.rank, SW_FORWARD, nullptr, nullptr, nullptr);
    if (status == SW_OK) status = sw_engine_wait(model, nullptr);
    EXPECT_TRUE(fails(status, SW_ERROR_MISMATCH,
                      {"rank 0 called sw_engine_acquire(unit 0",
                       "rank 1 called sw_engine_acquire(unit 1", "shard_ranks"}));
  });
}

// The communicators' timeout is two minutes.
TEST_P(OwnUnits, AreAnErrorWithinSecondsWhereNcclGathersAndTheOthersWaitElsewhere) {
  if (on_host()) GTEST_SKIP() << "hosts need no agreement";
  over_nccl([](const Rank& rank, sw_comm* comm, SmallModel& model) {
    sw_status status = rank.rank == 0
                           ? sw_engine_acquire(model, 4, SW_FORWARD, nullptr, nullptr, model.stream)
                           : sw_barrier(comm, nullptr);
    if (status == SW_OK)
      status = rank.rank == 0 ? sw_engine_wait(model, nullptr) : sw_comm_wait(comm);
    EXPECT_TRUE(
        fails(status, SW_ERROR_MISMATCH, {"another communicator", "unit 4", "shard_ranks"}));
  });
}

// Ranks 9 to 11 ask the matcher of rank 1, which asks that of rank 0.
TEST(ManyHosts, MayCallDifferentUnitsWithoutSharedMemory) {
  Job job{.size = 12, .held_back = 10};
  for (int rank = 0; rank < job.size; ++rank) job.machines.push_back(rank / 4);
  run_connected(job, [](const Rank& rank, sw_comm* comm) {
    SmallModel model(rank, 3, {{"a", Values(999, 1)}, {"b", Values(999, 2)}});
    model.create(comm);
    for (int step = 0; step < 4; ++step) {
      const std::array odd_one{kNobody, 10, 1, 5};
      for (const size_t unit : rank.rank == odd_one[step] ? Units{1, 0, 1} : Units{0, 1}) {
        EXPECT_TRUE(same(model.weights(unit), Values(999, static_cast<double>(unit) + 1 - step)));
      }
      model.backward({Values(999, 1), Values(999, 1)});
      model.step();
    }
  });
}

}  // namespace
}  // namespace shardwise::test
