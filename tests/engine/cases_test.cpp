// Small cases whose results were worked out by hand.
#include <atomic>
#include <thread>

#include "tests/engine/small_model.hpp"
#include "tests/support/barrier_hook.hpp"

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
      const sw_step_report report = model.step();
      EXPECT_NEAR(report.norm, 4, 1e-12);
      EXPECT_EQ(report.overflow, 0);
      for (size_t i = 0; i < ones.size(); ++i) {
        model.acquire(i, SW_FORWARD);
        EXPECT_EQ(reinterpret_cast<uintptr_t>(model.address(i)) % 128, 0);
        model.release(i, SW_FORWARD);
        EXPECT_TRUE(same(model.weights(i), Values(ones[i].size())));
        EXPECT_TRUE(same(model.tensor(i, "master"), Values(ones[i].size())));
      }
    }
  });
}

// With the large ones first, or in fp64, the sum would be 1.
TEST(SharedMemory, AddsGradientsInRankOrderAtEveryBucketSize) {
  run_connected({SW_DEVICE_HOST, 3}, [](const Rank& rank, sw_comm* comm) {
    const Values zeros(1 << 19);
    for (const size_t bucket_bytes : {1 << 20, 1 << 23}) {
      SmallModel model(rank, 2, {{"a", zeros}, {"b", zeros}});
      model.options.bucket_bytes = bucket_bytes;
      model.create(comm);
      const Values gradient(zeros.size(), rank.pick({1e8, 1.0, -1e8}));
      model.backward({gradient, gradient});
      EXPECT_EQ(model.step().norm, 0);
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
    EXPECT_TRUE(same(model.tensor(0, "step"), {1}));
    model.backward({{1}});
    model.step();
    EXPECT_TRUE(close(model.weights(0), {0.89 * 0.99 - 0.1}, 1e-6));
  });
}

TEST_P(Engine, ClipsTheSumOfAllPassesWhetherOrNotEachIsReduced) {
  at_each_stage(2, [](const Rank& rank, sw_comm* comm, int stage) {
    for (const int level : offloads()) {
      for (const int sync : {1, 0}) {
        SmallModel model(rank, stage, {{"w", {0, 0}}});
        offload(model, level);
        model.create(comm);
        sw::check(sw_engine_set_sync(model, sync));
        model.backward({rank.values({{2, 0}, {4, 0}})});
        sw::check(sw_engine_set_sync(model, 1));
        model.backward({rank.values({{0, 6}, {0, 2}})});
        EXPECT_NEAR(model.step(1).norm, 5, 1e-12);
        EXPECT_TRUE(close(model.weights(0), {-0.6, -0.8}, 1e-6));
        EXPECT_EQ(model.phase(SW_PHASE_REDUCE).count, 1 + sync);
      }
    }
  });
}

TEST_P(Engine, CountsATiedWeightOnce) {
  at_each_stage(2, [](const Rank& rank, sw_comm* comm, int stage) {
    SmallModel model(rank, stage, {{"embedding", {1, 2, 3}}, {"head", {0, 0, 0}}}, {sgd(0.125)});
    model.params[1].tied_to = "embedding";
    model.params[1].data = nullptr;
    model.create(comm);
    // The loss is the sum of E[0] x E.
    const double first = model.weights(0)[0];
    const Values head = model.weights(1);
    for (const size_t param : {1, 0}) {
      model.acquire(param, SW_BACKWARD);
      model.give(param, param == 1 ? Values(3, first) : Values{head[0] + head[1] + head[2], 0, 0});
      sw::check(sw_engine_grad_ready(model, param, model.stream));
      model.release(param, SW_BACKWARD);
    }
    sw::check(sw_engine_backward_end(model, model.stream));
    EXPECT_NEAR(model.step().norm, 7.141428, 1e-6);
    for (const size_t param : {0, 1})
      EXPECT_TRUE(same(model.weights(param), {0.125, 1.875, 2.875}));
  });
}

// Shards are multiples of 64 elements.
TEST_P(Engine, UpdatesTheShortLastShardOfATiedWeight) {
  at_each_stage(2, [](const Rank& rank, sw_comm* comm, int stage) {
    const Values ones(65, 1);
    SmallModel model(rank, stage, {{"embedding", ones}, {"head", ones}}, {sgd(0.125)});
    model.params[1].tied_to = "embedding";
    model.params[1].data = nullptr;
    model.create(comm);
    for (const size_t param : {1, 0}) {
      model.acquire(param, SW_BACKWARD);
      model.give(param, ones);
      sw::check(sw_engine_grad_ready(model, param, model.stream));
      model.release(param, SW_BACKWARD);
    }
    sw::check(sw_engine_backward_end(model, model.stream));
    model.step();
    for (const size_t param : {0, 1}) EXPECT_TRUE(same(model.weights(param), Values(65, 0.75)));
  });
}

TEST_P(Engine, MixesTypesGroupsAndFrozenWeightsInOneUnit) {
  at_each_stage(2, [](const Rank& rank, sw_comm* comm, int stage) {
    std::vector<sw_memory_report> reports;
    for (const size_t frozen : {1, 5000}) {
      SmallModel model(
          rank, stage,
          {{"a", {1}}, {"b", {1}, {}, SW_F32, 1}, {"f", Values(frozen, 1), {}, SW_BF16}},
          {adamw(0.1, 0.1), adamw(0.1, 0)});
      model.params[2].role = SW_FROZEN;
      for (sw_param& param : model.params) param.unit = 0;
      model.create(comm);
      model.open();
      EXPECT_TRUE(fails(sw_engine_grad_ready(model, 2, nullptr), SW_ERROR_ARGUMENT, {"frozen"}));
      model.backward({{1}, {1}});
      model.step();
      EXPECT_TRUE(close(join({model.weights(0), model.weights(1)}), {0.89, 0.9}, 1e-6));
      EXPECT_TRUE(same(model.weights(2), Values(frozen, 1)));
      reports.push_back(model.memory());
    }
    EXPECT_GT(reports[1].weights, reports[0].weights);
    EXPECT_EQ(reports[1].gradients, reports[0].gradients);
    EXPECT_EQ(reports[1].optimizer, reports[0].optimizer);
  });
}

TEST_P(Engine, GivesBuffersRankZerosValuesAtCreationAndWhenAsked) {
  at_each_stage(2, [](const Rank& rank, sw_comm* comm, int stage) {
    const double own = 1 + rank.rank;
    const Array mean(device(), SW_F32, {own, own, own}, 1);
    const Array count(device(), SW_I64, {own + (1 << 24)});
    SmallModel model(rank, stage, {{"w", {0}}, {"mean", Values(3)}, {"count", {0}, {}, SW_I64}});
    model.params[1].role = model.params[2].role = SW_BUFFER;
    model.params[1].data = mean.data();
    model.params[2].data = count.data();
    model.create(comm);
    EXPECT_TRUE(same(join({mean.read(), count.read()}), {1, 1, 1, 16777217}));
    mean.write({own, 5 * own, 7 * own});
    count.write({9 * own});
    model.backward({{1}});
    model.step();
    EXPECT_EQ(count.scalar(), 9 * own);
    sw::check(sw_engine_sync_buffers(model, model.stream));
    EXPECT_TRUE(same(join({mean.read(model.stream), count.read(model.stream)}), {1, 5, 7, 9}));
  });
}

TEST_P(Engine, SkipsOnEveryRankIfOneHasNanOrInfinity) {
  at_each_stage(2, [](const Rank& rank, sw_comm* comm, int stage) {
    for (const double p : {2.0, HUGE_VAL}) {
      SmallModel model(rank, stage, {{"w", {1, 1}, {}, SW_BF16}}, {adamw(0.25, 0)});
      model.options.norm_type = p;
      offload(model, (p == 2) == (stage % 2 == 0) ? 2 : 0);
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

TEST_P(Engine, DividesOneStepByTheCallersLossScale) {
  at_each_stage(2, [](const Rank& rank, sw_comm* comm, int stage) {
    SmallModel model(rank, stage, {{"w", {0}}});
    model.create(comm);
    const Array scale(rank.device, SW_F32, {8});
    model.backward({{16}});
    sw::check(sw_engine_unscale(model, static_cast<const float*>(scale.data()), model.stream));
    EXPECT_EQ(model.step().norm, 2);
    model.backward({{16}});
    EXPECT_EQ(model.step().norm, 16);
    EXPECT_TRUE(same(model.weights(0), {-18}));
  });
}

TEST_P(Engine, ForgetsGradientsThatTheCallerSkips) {
  at_each_stage(2, [](const Rank& rank, sw_comm* comm, int stage) {
    SmallModel model(rank, stage, {{"w", {0}}});
    model.create(comm);
    sw::check(sw_engine_skip(model, model.stream));
    model.backward({{100}});
    sw::check(sw_engine_norm(model, nullptr, model.stream));
    sw::check(sw_engine_skip(model, model.stream));
    sw::check(sw_engine_set_sync(model, 0));
    model.backward(rank.pick<std::vector<Values>>({{{100}}, {}}));
    sw::check(sw_engine_skip(model, model.stream));
    sw::check(sw_engine_set_sync(model, 1));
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
      model.open();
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

TEST_P(Engine, SharesItsCommunicatorWithAnother) {
  at_each_stage(2, [](const Rank& rank, sw_comm* comm, int stage) {
    SmallModel generator(rank, stage, {{"w", {0}}});
    SmallModel critic(rank, 3 - stage, {{"w", {10, 20}}}, {sgd(2)});
    generator.create(comm);
    critic.create(comm);
    for (int step = 0; step < 2; ++step) {
      critic.add(0, {1, 2.0 * rank.rank});
      generator.add(0, {4.0 * rank.rank});
      generator.backward({});
      critic.backward({});
      critic.step();
      generator.step();
    }
    EXPECT_TRUE(same(join({generator.weights(0), critic.weights(0)}), {-4, 6, 16}));
  });
}

std::atomic<int> meetings = 0;

TEST(HostEngine, ReducesABucketWhileTheBackwardPassGoesOn) {
  const auto first_has_reported = make_visible_to_ranks<std::atomic<bool>>();
  run_connected({}, [&](const Rank& rank, sw_comm* comm) {
    SmallModel model(rank, 2, {{"early", {0}}, {"late", {0}}});
    model.create(comm);
    after_barrier = [] { ++meetings; };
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
