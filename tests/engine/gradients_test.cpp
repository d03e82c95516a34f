// Gradients that are scaled, rounded, missing, out of order or uneven between the ranks.
#include "api/handles.hpp"
#include "tests/engine/small_model.hpp"

namespace shardwise::test {
namespace {

using Gradients = EngineTest;
RUN_ON_EACH_DEVICE(Gradients);

TEST_P(Gradients, OverflowOnOneRankHalvesTheScaleAndChangesNothingElse) {
  at_each_stage(2, [](const Rank& rank, sw_comm* comm, int stage) {
    for (const int level : offloads()) {
      SmallModel model(rank, stage, {{"w", {1, 1}, {}, SW_F16}}, {adamw(0.25, 0)});
      const bool is_max = (level > 0) == (stage % 2 == 0);  // Each norm meets each placement.
      model.options.norm_type = is_max ? HUGE_VAL : 2;
      const sw_scaler scaler = SW_SCALER_INIT;
      model.options.scaler = &scaler;
      offload(model, level);
      model.create(comm);
      model.backward({{16384, -16384}});
      EXPECT_NEAR(model.step().norm, is_max ? 0.25 : std::sqrt(0.125), 1e-12);
      const auto state = [&] {
        return join({model.weights(0), model.tensor(0, "master"), model.tensor(0, "moment1"),
                     model.tensor(0, "moment2"), model.tensor(0, "step")});
      };
      const Values before = state();
      EXPECT_TRUE(
          close(before, {0.75, 1.25, 0.75, 1.25, 0.025, -0.025, 6.25e-5, 6.25e-5, 1}, 1e-6));
      for (const auto& [bad, scale] : {std::pair(NAN, 32768), std::pair(INFINITY, 16384)}) {
        model.backward({rank.values({{1, 1}, {bad, 1}})});
        const sw_step_report report = model.step(1);
        EXPECT_TRUE(
            same({report.norm, report.loss_scale, 1.0 * report.overflow, 1.0 * report.skipped},
                 {bad, 1.0 * scale, 1, 1}));
        EXPECT_TRUE(same(state(), before));
      }
    }
  });
}

TEST_P(Gradients, TheScaleGrowsAfterGoodStepsAndStaysFinite) {
  run_connected({device(), 1}, [](const Rank& rank, sw_comm* comm) {
    SmallModel model(rank, 2, {{"w", {0}}});
    const sw_scaler scaler = {sizeof scaler, 0x1p120, 16, 0.25, 2};
    model.options.scaler = &scaler;
    model.create(comm);
    Values exponents;
    for (const double gradient : {1.0, HUGE_VAL, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0}) {
      model.backward({{gradient}});
      exponents.push_back(std::log2(model.step().loss_scale));
    }
    EXPECT_TRUE(same(exponents, {120, 118, 118, 122, 122, 126, 126, 126}));
  });
}

TEST_P(Gradients, TravelInTheWireType) {
  at_each_stage(2, [](const Rank& rank, sw_comm* comm, int stage) {
    SmallModel model(rank, stage, {{"w", Values(128)}});
    model.options.wire_dtype = SW_BF16;
    model.create(comm);
    model.backward({Values(128, rank.pick({257.0, 1.0}))});
    model.step();
    // 257 is rounded to 256, but the sum of 256 and 1 is not.
    EXPECT_TRUE(same(model.weights(0), Values(128, -128.5)));
    // NCCL adds on the way, so the values travel in fp32.
    const size_t width = rank.device == SW_DEVICE_CUDA && !comm->is_p2p() ? 4 : 2;
    EXPECT_EQ(model.phase(SW_PHASE_REDUCE).bytes, 64 * (stage == 0 ? width + 4 : width));
  });
}

TEST_P(Gradients, StrictModeNamesOneThatIsMissing) {
  at_each_stage(2, [](const Rank& rank, sw_comm* comm, int stage) {
    SmallModel model(rank, stage, {{"used", {0}}, {"forgotten", {0}}, {"frozen", {0}}});
    model.params[2].role = SW_FROZEN;
    model.options.strict = 1;
    model.create(comm);
    model.add(0, {1});
    if (rank.rank == 0) model.add(1, {4});
    const sw_status status = model.try_end();
    if (rank.rank == 1) {
      EXPECT_TRUE(fails(status, SW_ERROR_ORDER, {"strict", "\"forgotten\"", "again"}));
      sw::check(sw_engine_backward_end(model, model.stream));
    }
    model.step();
    EXPECT_TRUE(same(join({model.weights(0), model.weights(1)}), {-1, -2}));
  });
}

TEST_P(Gradients, ThatDifferByRankDoNotDeadlockWithTheCallersCollectives) {
  run_connected({device(), 2, kNobody, kNobody, 8}, [](const Rank& rank, sw_comm* comm) {
    SmallModel model(rank, 2, {{"a", {0}}, {"b", {0}}, {"c", {0}}, {"d", {0}}});
    model.create(comm);
    const Array two(device(), SW_F32, {2});  // Freeing it would wait for the whole GPU.
    for (int step = 0; step < 3; ++step) {
      for (const size_t param : {3, 2, 1, 0}) {
        if (rank.rank == 0 || step == 0 || param != 3) {
          sw::check(sw_engine_add_grad(model, param, two.data(), SW_F32, model.stream));
          sw::check(sw_engine_grad_ready(model, param, model.stream));
        }
        sw::check(sw_barrier(comm, model.stream));
      }
      sw::check(sw_engine_backward_end(model, model.stream));
      model.step();
    }
    EXPECT_TRUE(same(join({model.weights(0), model.weights(3)}), {-6, -4}));
  });
}

TEST_P(Gradients, ThatWaitForTheirTurnTakeBoundedMemory) {
  run_connected({device(), 1}, [](const Rank& rank, sw_comm* comm) {
    const std::vector<const char*> names = {"a", "b", "c", "d", "e", "f", "g", "h"};
    std::vector<SmallParam> params = {{"embedding", Values(10'000)}};
    for (const char* name : names) params.push_back({name, {0}});
    SmallModel model(rank, 2, params);
    model.create(comm);
    const size_t planned = model.memory().buffers;
    for (size_t unused = 0; unused <= names.size(); ++unused) {
      for (size_t param = params.size(); param-- > 0;) {
        if (param == unused && unused > 0) continue;
        model.give(param, params[param].values);
        sw::check(sw_engine_grad_ready(model, param, model.stream));
      }
      sw::check(sw_engine_backward_end(model, model.stream));
    }
    EXPECT_LT(model.memory().buffers, planned + 45'000);
  });
}

TEST_P(Gradients, ThatAreNotReducedWhenTheDataEndsNeedOnlyAnEmptyPass) {
  at_each_stage(2, [](const Rank& rank, sw_comm* comm, int stage) {
    SmallModel model(rank, stage, {{"w", {0}}});
    model.options.strict = model.options.weighted = 1;
    model.create(comm);
    sw::check(sw_engine_set_sync(model, 0));
    int left = rank.pick({1, 0});
    for (int any = 0; sw::check(sw_engine_next_batch(model, left > 0, &any)), any != 0; --left) {
      sw::check(sw_engine_add_weight(model, 3));
      model.backward({{6}});
    }
    sw::check(sw_engine_set_sync(model, 1));
    sw::check(sw_engine_backward_end(model, model.stream));
    model.step();
    EXPECT_TRUE(same(model.weights(0), {-2}));
  });
}

TEST_P(Gradients, MayComeInOppositeOrdersAndRankZerosIsLearned) {
  run_staggered({device()}, [](const Rank& rank, sw_comm* comm) {
    for (const int stage : {0, 1, 2}) {
      SmallModel model(rank, stage, {{"a", {0}}, {"b", {0}}, {"c", {0}}, {"d", {0}}});
      model.create(comm);
      std::vector<size_t> learned(4);
      EXPECT_EQ(sw_engine_grad_order(model, learned.data()), SW_ERROR_ORDER);
      for (int pass = 0; pass < 2; ++pass) {
        uint64_t reduced = 4 * pass;
        for (const size_t param : rank.pick<std::vector<size_t>>({{0, 2, 1, 3}, {3, 1, 2, 0}})) {
          model.give(param, {1.0 + param + rank.rank});
          sw::check(sw_engine_grad_ready(model, param, model.stream));
          // Now rank 0 reduces each bucket as soon as it has it.
          if (pass == 1 && rank.rank == 0 && param == 0) {
            EXPECT_EQ(model.phase(SW_PHASE_REDUCE).count, ++reduced);
          }
        }
        sw::check(sw_engine_backward_end(model, model.stream));
      }
      sw::check(sw_engine_grad_order(model, learned.data()));
      EXPECT_EQ(learned, (std::vector<size_t>{0, 2, 1, 3}));
      model.step();
      for (const size_t param : learned)
        EXPECT_TRUE(same(model.weights(param), {-3.0 - 2 * param}));
    }
  });
}

TEST_P(Gradients, AreBucketedInTheOrderOfAHint) {
  run_connected({device()}, [](const Rank& rank, sw_comm* comm) {
    SmallModel model(rank, 2, {{"a", {0}}, {"b", {0}}, {"c", {0}}, {"d", {0}}});
    const std::array<size_t, 4> hint = {0, 2, 1, 3};
    model.options.grad_order = hint.data();
    model.options.bucket_bytes = 8;
    model.create(comm);
    for (size_t i = 0; i < hint.size(); ++i) {
      sw::check(sw_engine_grad_ready(model, hint[i], model.stream));
      EXPECT_EQ(model.phase(SW_PHASE_REDUCE).count, (i + 1) / 2);
    }
  });
}

TEST_P(Gradients, OfARankWithNoBatchAreZero) {
  at_each_stage(2, [](const Rank& rank, sw_comm* comm, int stage) {
    SmallModel model(rank, stage, {{"w", {0}}});
    model.options.strict = 1;
    model.create(comm);
    int left = rank.pick({2, 1});
    for (int any = 0; sw::check(sw_engine_next_batch(model, left > 0, &any)), any != 0; --left) {
      if (left > 0 || stage == 3) model.backward({{left > 0 ? 2 : NAN}});
      if (left <= 0 && stage < 3) sw::check(sw_engine_backward_end(model, model.stream));
      model.step();
    }
    EXPECT_TRUE(same(model.weights(0), {-3}));

    left = rank.pick({3, 1});
    Values outputs;
    for (int any = 0; sw::check(sw_engine_next_batch(model, left > 0, &any)), any != 0; --left) {
      const double output = model.weights(0)[0] * left;
      if (left > 0) outputs.push_back(output);
    }
    EXPECT_TRUE(same(outputs, rank.values({{-9, -6, -3}, {-3}})));
  });
}

TEST_P(Gradients, AreDividedByTheTotalWeight) {
  at_each_stage(2, [](const Rank& rank, sw_comm* comm, int stage) {
    SmallModel model(rank, stage, {{"w", {0}}}, {sgd(1, 0.5)});
    model.options.weighted = 1;
    model.create(comm);
    const auto step = [&](double gradient, double tokens) {
      model.backward({{gradient}});
      EXPECT_TRUE(
          fails(sw_engine_norm(model, nullptr, nullptr), SW_ERROR_ORDER, {"sw_engine_add_weight"}));
      EXPECT_EQ(sw_engine_add_weight(model, -1), SW_ERROR_ARGUMENT);
      sw::check(sw_engine_add_weight(model, tokens));
      const sw_step_report r = model.step();
      return Values{r.norm, r.weight, 1.0 * r.overflow, 1.0 * r.skipped, model.weights(0)[0]};
    };
    EXPECT_TRUE(same(step(rank.pick({4, 0}), rank.pick({1, 3})), {1, 4, 0, 0, -1}));
    EXPECT_TRUE(same(step(rank.pick({4, 0}), rank.pick({1, 0})), {4, 1, 0, 0, -4.5}));
    EXPECT_TRUE(same(step(0, 0), {0, 0, 0, 1, -4.5}));
  });
}

}  // namespace
}  // namespace shardwise::test
