// Small cases whose results were worked out by hand.
#include <atomic>
#include <thread>

#include "comm/shm/group.hpp"
#include "tests/engine/small_model.hpp"

namespace shardwise::test {
namespace {

using Engine = EngineTest;
RUN_ON_EACH_DEVICE(Engine);

TEST_P(Engine, StartsFromRankZerosWeights) {
  at_each_stage(2, [](const Rank& rank, sw_comm* comm, int stage) {
    SmallModel model(rank, stage, {{"w", Values(200, 1 + rank.rank)}, {"zeros", {7}}});
    model.params[1].data = nullptr;
    model.create(comm);
    EXPECT_TRUE(same(model.weights(0), Values(200, 1)));
    EXPECT_TRUE(same(model.weights(1), {0}));
  });
}

TEST_P(Engine, AlignsWeightsLargerAndSmallerThanABucket) {
  at_each_stage(2, [](const Rank& rank, sw_comm* comm, int stage) {
    const std::vector<Values> ones = {Values(3, 1), Values(8, 1), Values(5, 1)};
    for (const size_t bucket_bytes : {8, 1000}) {
      SmallModel model(
          rank, stage,
          {{"a", ones[0], {}, SW_BF16}, {"b", ones[1], {}, SW_BF16}, {"c", ones[2], {}, SW_BF16}});
      model.options.bucket_bytes = bucket_bytes;
      model.create(comm);
      model.backward(ones);
      EXPECT_NEAR(model.step().norm, 4, 1e-12);
      for (size_t i = 0; i < ones.size(); ++i) {
        const void* weights = nullptr;
        sw::check(sw_engine_weights(model, i, &weights));
        EXPECT_EQ(reinterpret_cast<uintptr_t>(weights) % 128, 0);
        EXPECT_TRUE(same(model.weights(i), Values(ones[i].size())));
      }
    }
  });
}

TEST_P(Engine, TrainsAModelSmallerThanTheJob) {
  at_each_stage(4, [](const Rank& rank, sw_comm* comm, int stage) {
    SmallModel model(rank, stage, {{"scalar", {1}}, {"pair", {1, 1}}, {"empty", {}, {0, 8}}},
                     {sgd(0.5)});
    model.params[0].ndim = 0;
    model.create(comm);
    model.backward({{1}, {1, 1}, {}});
    model.step();
    EXPECT_TRUE(same(join({model.weights(0), model.weights(1)}), {0.5, 0.5, 0.5}));
  });
}

TEST_P(Engine, AveragesOverAllRanksAndRestsAParameterThatNoneUsed) {
  at_each_stage(2, [](const Rank& rank, sw_comm* comm, int stage) {
    SmallModel model(rank, stage, {{"b", {1}}, {"a", {0}, {}, SW_F32, 1}},
                     {adamw(0.1, 0.1), sgd(1)});
    model.create(comm);
    model.backward({{1}});
    model.step();
    if (rank.rank == 0) model.add(1, {2});
    model.backward({});
    model.step();
    EXPECT_TRUE(close(model.weights(0), {0.89}, 1e-6));
    EXPECT_TRUE(same(model.weights(1), {-1}));
    // Had its step count moved, the bias correction would show it.
    model.backward({{1}});
    model.step();
    EXPECT_TRUE(close(model.weights(0), {0.89 * 0.99 - 0.1}, 1e-6));
  });
}

TEST_P(Engine, ClipsTheSumOfAllPasses) {
  at_each_stage(2, [](const Rank& rank, sw_comm* comm, int stage) {
    SmallModel model(rank, stage, {{"w", {0, 0}}});
    model.create(comm);
    model.backward({rank.values({{2, 0}, {4, 0}})});
    model.backward({rank.values({{0, 6}, {0, 2}})});
    EXPECT_NEAR(model.step(1).norm, 5, 1e-12);
    EXPECT_TRUE(close(model.weights(0), {-0.6, -0.8}, 1e-6));
  });
}

TEST_P(Engine, SkipsOnEveryRankIfOneHasNanOrInfinity) {
  at_each_stage(2, [](const Rank& rank, sw_comm* comm, int stage) {
    for (const double p : {2.0, HUGE_VAL}) {
      SmallModel model(rank, stage, {{"w", {1, 1}, {}, SW_BF16}}, {adamw(0.25, 0)});
      model.options.norm_type = p;
      model.create(comm);
      for (const double bad : {NAN, INFINITY}) {
        model.backward({rank.values({{1, 1}, {bad, 1}})});
        const sw_step_report report = model.step(1);
        EXPECT_EQ(report.overflow, 1);
        EXPECT_TRUE(same({report.norm}, {bad}));
        EXPECT_TRUE(same(model.weights(0), {1, 1}));
      }
      // Only a first step on fresh moments moves by exactly the learning rate.
      model.backward({{-3, 5}});
      EXPECT_EQ(model.step().overflow, 0);
      EXPECT_TRUE(same(model.weights(0), {1.25, 0.75}));
    }
  });
}

TEST_P(Engine, ForgetsGradientsThatTheCallerSkips) {
  at_each_stage(2, [](const Rank& rank, sw_comm* comm, int stage) {
    SmallModel model(rank, stage, {{"w", {0}}});
    model.create(comm);
    model.backward({{100}});
    sw::check(sw_engine_norm(model, nullptr, model.stream));
    sw::check(sw_engine_skip(model));
    model.backward({{1}});
    model.step();
    EXPECT_TRUE(same(model.weights(0), {-1}));
  });
}

TEST_P(Engine, ZeroesABufferOnceInEachPassIfAskedTo) {
  at_each_stage(1, [](const Rank& rank, sw_comm* comm, int stage) {
    SmallModel model(rank, stage, {{"w", {0, 0}}});
    model.create(comm);
    for (int pass = 0; pass < 2; ++pass) {
      void* buffer = nullptr;
      sw::check(sw_engine_grad_buffer(model, 0, &buffer, nullptr, model.stream));
      EXPECT_EQ(model.stream.read(buffer, 8), Bytes(8));
      model.add(0, {1, 2});
      int add = 0;
      sw::check(sw_engine_grad_buffer(model, 0, &buffer, &add, model.stream));
      EXPECT_EQ(add, 1);
      sw::check(sw_engine_grad_buffer(model, 0, &buffer, nullptr, model.stream));
      model.backward({});
    }
    model.step();
    EXPECT_TRUE(same(model.weights(0), {-2, -4}));
  });
}

TEST_P(Engine, HoldsLessAtEachStage) {
  run_connected({device(), 4}, [](const Rank& rank, sw_comm* comm) {
    constexpr size_t kBytes = size_t{4} * 1024 * 4;
    const Values w(1024);
    // In quarters of the model: weights; whole and reduced gradients; two moments.
    const std::vector<std::array<size_t, 3>> expected = {
        {4, 4 + 4, 8}, {4, 4 + 1, 2}, {4, 2 + 1, 2}};
    for (const int stage : {0, 1, 2}) {
      SmallModel model(rank, stage, {{"a", w}, {"b", w}, {"c", w}, {"d", w}}, {adamw(1, 0)});
      model.create(comm);
      sw_memory_report report = SW_MEMORY_REPORT_INIT;
      sw::check(sw_engine_memory(model, &report));
      EXPECT_EQ((std::array{report.weights * 4 / kBytes, report.gradients * 4 / kBytes,
                            report.optimizer * 4 / kBytes}),
                expected[stage]);
    }
  });
}

TEST_P(Engine, LeavesItsCommunicatorFreeAndOutlivesIt) {
  run_ranks({device(), 2}, [](const Rank& rank) {
    sw::Comm comm = rank.connect();
    SmallModel model(rank, 2, {{"w", {0}}});
    model.create(comm.get());
    model.add(0, {2});
    if (rank.rank == 0) sw::check(sw_engine_grad_ready(model, 0, model.stream));
    sw::check(sw_barrier(comm.get(), nullptr));
    comm.reset();
    model.backward({});
    model.step();
    EXPECT_TRUE(same(model.weights(0), {-2}));
  });
}

std::atomic<int> meetings = 0;

TEST(HostEngine, ReducesABucketWhileTheBackwardPassGoesOn) {
  const auto first_has_reported = make_visible_to_ranks<std::atomic<bool>>();
  run_connected({}, [&](const Rank& rank, sw_comm* comm) {
    SmallModel model(rank, 2, {{"early", {0}}, {"late", {0}}});
    model.create(comm);
    shm::after_meeting = [] { ++meetings; };
    // Rank 0 does not wait for rank 1, and the bucket opens and closes with no further call.
    while (rank.rank == 1 && !*first_has_reported) std::this_thread::yield();
    model.add(1, {3});
    sw::check(sw_engine_grad_ready(model, 1, nullptr));
    *first_has_reported = true;
    while (meetings < 2) std::this_thread::yield();
    model.backward({{4}});
    EXPECT_EQ(model.step().norm, 5);
  });
}

}  // namespace
}  // namespace shardwise::test
