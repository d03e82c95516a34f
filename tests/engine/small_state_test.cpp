// The optimizer's state in 8 bits.
#include <numeric>

#include "tests/engine/small_model.hpp"
#include "tests/support/codecs.hpp"

namespace shardwise::test {
namespace {

using SmallState = EngineTest;
RUN_ON_EACH_DEVICE(SmallState);

double mean_of(const Values& values) {
  return std::reduce(values.begin(), values.end()) / static_cast<double>(values.size());
}

size_t kept_bytes(const sw_memory_report& report) {
  return report.weights + report.gradients + report.optimizer;
}

TEST_P(SmallState, TakesSevenBytesAParameterAndNineWithSeveralPasses) {
  run_connected({device(), 2}, [](const Rank& rank, sw_comm* comm) {
    constexpr size_t kCount = 1 << 15;
    SmallModel model(rank, 3, {{"w", Values(kCount, 1), {}, SW_BF16}}, {adamw(0.01, 0.1)});
    model.options.state_bits = 8;
    sw_memory_report plan = SW_MEMORY_REPORT_INIT;
    uint64_t sent = 0;
    sw::check(sw_plan(model.params.data(), 1, sizeof(sw_param), &model.options, device(), 2, &plan,
                      &sent));
    EXPECT_EQ(2 * kept_bytes(plan), 7.125 * kCount);
    model.create(comm);
    for (const int passes : {1, 1, 3}) {
      for (int pass = 0; pass < passes; ++pass) model.backward({Values(kCount, 1)});
      model.step();
      EXPECT_EQ(2 * kept_bytes(model.memory()), (passes == 1 ? 7.125 : 9.125) * kCount);
    }
  });
}

// Each step starts from the state as it is stored, so only its own rounding is in question.
TEST_P(SmallState, AStepIsTheExactOneRoundedToANeighbouringCode) {
  constexpr size_t kCount = 333;
  run_connected({device(), 2}, [](const Rank& rank, sw_comm* comm) {
    for (const sw_optimizer& optimizer : {adamw(0.01, 0.1), sgd(0.02, 0.01, 0.9), sgd(0.02)}) {
      for (const sw_dtype dtype : kFloatTypes) {
        const bool has2 = optimizer.algorithm != SW_SGD;
        const bool has1 = has2 || optimizer.momentum != 0;
        SmallModel model(rank, 2, {{"w", random_values(1, kCount, dtype), {}, dtype}}, {optimizer});
        model.options.state_bits = 8;
        model.create(comm);
        for (int step = 0; step < 3; ++step) {
          ReferenceTensor exact(model.tensor(0, "master"));
          if (has1) exact.moment1 = model.tensor(0, "moment1");
          if (has2) exact.moment2 = model.tensor(0, "moment2");
          exact.steps = step;
          const Values gradient = round_to(dtype, random_values(step + 2, kCount, SW_BF16));
          exact.step(optimizer, gradient);
          model.backward({gradient});
          model.step();

          const Values master = model.tensor(0, "master");
          EXPECT_TRUE(same(model.weights(0), round_to(dtype, master)));
          for (size_t i = 0; i < kCount; ++i) {
            const double rounding = dtype == SW_F32 ? 0 : correction_step(dtype, exact.weights[i]);
            ASSERT_NEAR(master[i], exact.weights[i], rounding + 2e-7) << i;
          }
          const auto expect_codes = [&](const char* name, sw_codec codec, const Values& right) {
            const ReferenceCodec reference(codec);
            const Values stored = model.tensor(0, name);
            for (size_t i = 0; i < kCount; ++i) {
              const double scale = reference.scale(right, i);
              ASSERT_NEAR(reference.ideal_code(stored[i], scale),
                          reference.ideal_code(right[i], scale), 1)
                  << name << " " << i;
            }
          };
          if (has1) expect_codes("moment1", SW_CODEC_SQUARE_ROOT, exact.moment1);
          if (has2) expect_codes("moment2", SW_CODEC_FOURTH_ROOT, exact.moment2);
        }
      }
    }
  });
}

// Each step is a tenth of a correction's, and a fortieth of the second moment's.
TEST_P(SmallState, ChangesThatAreSmallerThanACodeAddUp) {
  run_connected({device(), 1}, [](const Rank& rank, sw_comm* comm) {
    constexpr size_t kCount = 2048;
    constexpr int kSteps = 100;
    // Just short of the tie with the next weight, which the masters must cross.
    const double start = 1 + 125 * 0x1p-15;
    SmallModel model(
        rank, 2,
        {{"w", Values(kCount, 1), {}, SW_BF16, 0}, {"v", Values(kCount, 1), {}, SW_F32, 1}},
        {sgd(0x1p-15 / 10), adamw(0, 0)});
    model.options.state_bits = 8;
    model.create(comm);
    // The first element of each block keeps its moment, and with that the block's scale.
    Values moment(kCount, std::pow(100.0 / 255, 4));
    Values gradient(kCount);
    for (size_t i = 0; i < kCount; i += 64) moment[i] = gradient[i] = 1;
    model.set(0, "master", Values(kCount, start));
    model.set(1, "moment2", moment);
    for (int step = 0; step < kSteps; ++step) {
      model.backward({Values(kCount, -1), gradient});
      model.step();
    }
    EXPECT_NEAR((mean_of(model.tensor(0, "master")) - start) / 0x1p-15, kSteps / 10.0, 0.4);
    Values decayed = model.tensor(1, "moment2");
    std::erase_if(decayed, [](double value) { return value > 0.5; });
    EXPECT_NEAR(mean_of(decayed) / moment[1], std::pow(0.999, kSteps), 0.01);
  });
}

// The small moments are a tenth of the first code.
TEST_P(SmallState, TinyMomentsBesideALargeOneAreRightOnAverage) {
  run_connected({device(), 1}, [](const Rank& rank, sw_comm* comm) {
    constexpr size_t kCount = 1 << 14;
    constexpr double kTiny = 0.1 / (127 * 127);
    SmallModel model(rank, 2, {{"w", Values(kCount)}}, {sgd(1, 0, 0.9)});
    model.options.state_bits = 8;
    model.create(comm);
    Values gradient(kCount, kTiny);
    for (size_t i = 0; i < kCount; i += 64) gradient[i] = 1;
    model.backward({gradient});
    model.step();
    Values moments = model.tensor(0, "moment1");
    std::erase(moments, 1);
    EXPECT_NEAR(mean_of(moments) / kTiny, 1, 0.1);
  });
}

// Only rank 0 has gradients, and they are weighted, so the number of ranks does not round them.
Values state_after_training(const Rank& rank, sw_comm* comm, int stage, int offload_level) {
  SmallModel model(rank, stage,
                   {{"a", random_values(1, 700, SW_BF16), {}, SW_BF16},
                    {"b", random_values(2, 65, SW_F16, 1e-4), {}, SW_F16},
                    {"c", random_values(3, 130)}},
                   {adamw(1e-5, 0.1)});
  model.options.state_bits = 8;
  model.options.weighted = 1;
  model.options.bucket_bytes = stage == 1 ? 1 << 20 : 1;
  model.options.move_params_to_cpu = offload_level >= 1;
  model.options.move_grads_to_cpu = offload_level >= 2;
  model.create(comm);
  for (int pass = 0; pass < 6; ++pass) {
    const double scale = rank.rank == 0 ? 1 : 0;
    model.backward({random_values(pass, 700, SW_BF16, scale),
                    random_values(pass, 65, SW_F16, scale),
                    random_values(pass, 130, SW_F32, scale)});
    sw::check(sw_engine_add_weight(model, scale));
    if (pass % 3 == 2) model.step();
  }
  std::vector<Values> all;
  for (size_t param = 0; param < 3; ++param) {
    for (const char* name : {"master", "moment1", "moment2"}) {
      all.push_back(model.tensor(param, name));
      EXPECT_TRUE(same(read_alone(model, param, name, all.back().size(), SW_F32, model.stream),
                       all.back()));
    }
  }
  return join(all);
}

TEST_P(SmallState, HasTheSameBitsOnAnyDeviceStageAndRanks) {
  const auto expected = make_visible_to_ranks<std::array<double, 3 * (700 + 65 + 130)>>();
  run_connected({SW_DEVICE_HOST, 1}, [&](const Rank& rank, sw_comm* comm) {
    std::ranges::copy(state_after_training(rank, comm, 0, 0), expected->begin());
  });
  run_connected({device(), 3}, [&](const Rank& rank, sw_comm* comm) {
    for (const int stage : {0, 1, 2, 3}) {
      for (const int level : offloads()) {
        EXPECT_TRUE(same(state_after_training(rank, comm, stage, level),
                         {expected->begin(), expected->end()}))
            << "stage " << stage << ", offload " << level;
      }
    }
  });
}

// In bf16 alone, 256 + 0.25 is 256.
TEST_P(SmallState, SmallGradientsOfManyPassesAreNotLost) {
  run_connected({device(), 2}, [](const Rank& rank, sw_comm* comm) {
    for (const int stage : {0, 3}) {
      for (const int level : offloads()) {
        SmallModel model(rank, stage, {{"w", Values(200, 512), {}, SW_BF16}});
        model.options.state_bits = 8;
        offload(model, level);
        model.create(comm);
        for (const double expected : {512 - 130, 512 - 260}) {
          model.backward({Values(200, 128)});
          for (int pass = 0; pass < 17; ++pass) model.backward({Values(200, 0.125)});
          EXPECT_NEAR(model.step().norm, 130 * std::sqrt(200), 1e-3);
          EXPECT_TRUE(same(model.tensor(0, "master"), Values(200, expected)));
        }
      }
    }
  });
}

TEST_P(SmallState, WrittenWeightsAreWhatTheMasterRoundsTo) {
  at_each_stage(2, [](const Rank& rank, sw_comm* comm, int stage) {
    for (const int level : offloads()) {
      SmallModel model(rank, stage, {{"w", {1, 1, 1, 1}, {}, SW_BF16}});
      model.options.state_bits = 8;
      offload(model, level);
      model.create(comm);
      const double precise = 1 - 100 * 0x1p-16;
      model.set(0, "master", Values(4, precise));
      sw::check(sw_engine_gather_begin(model, 0, 1, model.stream));
      model.write(0, {1, 0, 4, -HUGE_VAL});
      sw::check(sw_engine_gather_end(model, model.stream));
      // Only an engine that has the old weights too can tell that a correction is out of date.
      const bool knows = stage == 3 || (level > 0 && !on_host());
      EXPECT_TRUE(
          same(model.tensor(0, "master"), {precise, 0, knows ? 4 : 4 * precise, -HUGE_VAL}));
      EXPECT_TRUE(same(model.weights(0), {1, 0, 4, -HUGE_VAL}));
    }
  });
}

TEST_P(SmallState, RefusesWhatNeedsShardsOfFloats) {
  run_connected({device(), 1}, [](const Rank& rank, sw_comm* comm) {
    SmallModel external(rank, 2, {{"w", {1}}}, {SW_EXTERNAL_INIT});
    external.options.state_bits = 8;
    EXPECT_TRUE(fails(external.try_create(comm), SW_ERROR_ARGUMENT, {"SW_EXTERNAL", "state_bits"}));
    SmallModel model(rank, 2, {{"w", {1}, {}, SW_F16}}, {adamw(1, 0)});
    model.options.state_bits = 16;
    EXPECT_TRUE(fails(model.try_create(comm), SW_ERROR_ARGUMENT, {"8 or 32", "16"}));
    model.options.state_bits = 8;
    model.create(comm);
    sw_shard shard = SW_SHARD_INIT;
    for (const char* name : {"master", "moment1", "moment2"}) {
      EXPECT_TRUE(
          fails(sw_engine_shard(model, 0, name, &shard), SW_ERROR_ARGUMENT, {"sw_engine_read"}));
    }
    EXPECT_EQ(Shard(model, 0, "grad/sum").dtype, SW_BF16);
  });
}

}  // namespace
}  // namespace shardwise::test
