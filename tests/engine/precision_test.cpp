// What 16-bit weights and gradients must not lose.
#include "core/environment.hpp"
#include "tests/engine/small_model.hpp"

namespace shardwise::test {
namespace {

using Precision = EngineTest;
RUN_ON_EACH_DEVICE(Precision);

// It spans several ranks' shards, and ends in a part of a vector.
constexpr size_t kElements = 333;

// `even` at the even places, and `odd` at the others.
Values alternating(double even, double odd) {
  Values values(kElements, odd);
  for (size_t i = 0; i < values.size(); i += 2) values[i] = even;
  return values;
}

TEST_P(Precision, AWriteToTheWeightsReachesTheMastersAndLeavesTheRestTheirBits) {
  constexpr double kTiny = 0x1p-16;
  run_connected({device()}, [&](const Rank& rank, sw_comm* comm) {
    for (const sw_dtype dtype : {SW_BF16, SW_F16, SW_F32}) {
      for (const int stage : {0, 1, 2}) {
        SmallModel model(rank, stage, {{"w", Values(kElements, 4), {}, dtype}});
        offload(model, stage == 1 ? 1 : 0);
        model.create(comm);
        const auto write_even = [&](double value) {
          Values weights = model.weights(0);
          for (size_t i = 0; i < weights.size(); i += 2) weights[i] = value;
          model.write(0, weights);
          model.stream.sync();
        };
        model.backward({Values(kElements, kTiny)});
        model.step();

        write_even(1);
        model.backward({Values(kElements, 0.5)});
        model.step();
        EXPECT_TRUE(same(model.tensor(0, "master"), alternating(0.5, 3.5 - kTiny)));

        write_even(2);  // Then the parameter rests, in a step that publishes it all the same.
        model.backward({});
        sw::check(sw_engine_norm(model, nullptr, model.stream));
        sw::check(sw_engine_clip(model, nullptr, model.stream));
        sw::check(sw_engine_update(model, nullptr, model.stream));
        EXPECT_EQ(model.weights(0)[0], 2);

        write_even(8);
        EXPECT_TRUE(same(model.tensor(0, "master"), alternating(8, 3.5 - kTiny)));
      }
    }
  });
}

TEST_P(Precision, PassesThatDoNotReduceAddUpInFp32) {
  run_connected({device()}, [&](const Rank& rank, sw_comm* comm) {
    for (const int stage : {0, 1, 2, 3}) {
      SmallModel model(rank, stage,
                       {{"w", {0}, {}, SW_BF16}, {"b", {0}, {}, SW_BF16}, {"c", {0}, {}, SW_BF16}});
      model.create(comm);
      for (const int step : {1, 2}) {
        // In bf16, 256 + 1 is 256.
        for (int pass = 0; pass <= 4; ++pass) {
          sw::check(sw_engine_set_sync(model, pass == 4 ? 1 : 0));
          model.add(0, {pass == 0 ? 256.0 : 1.0});
          model.add(1 + pass % 2, {1});
          sw::check(model.try_end());
        }
        model.step();
        EXPECT_TRUE(same(
            join({model.tensor(0, "master"), model.tensor(1, "master"), model.tensor(2, "master")}),
            {-260.0 * step, -3.0 * step, -2.0 * step}));
      }
    }
  });
}

TEST_P(Precision, AFrozenParameterMayKeepItsFp32Values) {
  at_each_stage(2, [&](const Rank& rank, sw_comm* comm, int stage) {
    SmallModel model(rank, stage, {{"w", {0}}, {"f", Values(kElements), {}, SW_BF16}});
    model.params[1].role = SW_FROZEN_WITH_MASTER;
    model.create(comm);
    const std::vector<float> precise(kElements, 999);
    sw::check(
        sw_engine_set_tensor(model, 1, "master", precise.data(), 4 * kElements, 0, model.stream));
    model.backward({{1}});
    model.step();
    EXPECT_TRUE(same(model.weights(1), Values(kElements, 1000)));
    EXPECT_TRUE(same(model.tensor(1, "master"), Values(kElements, 999)));
  });
}

TEST_P(Precision, HybridShardingAddsInTheOrderOfTheRanks) {
  const std::string transport =
      env_text("SHARDWISE_TRANSPORT").value_or(on_host() ? "shm" : "nccl");
  if ((transport != "shm" && transport != "p2p") || test_machines() > 0) {
    GTEST_SKIP() << "only shared memory and p2p promise that order";
  }
  run_connected({device(), 4}, [&](const Rank& rank, sw_comm* comm) {
    for (const int shard_ranks : {0, 2}) {
      SmallModel model(rank, 2, {{"w", Values(kElements)}});
      model.options.shard_ranks = shard_ranks;
      model.create(comm);
      model.backward({Values(kElements, rank.pick({1e8, 1.0, -1e8, 1.0}))});
      model.step();
      // In fp32, 1e8 + 1 is 1e8.
      EXPECT_TRUE(same(model.weights(0), Values(kElements, -0.25)));
    }
  });
}

}  // namespace
}  // namespace shardwise::test
