// What one rank can read and change without the others.
#include "tests/engine/small_model.hpp"

namespace shardwise::test {
namespace {

class Reads : public EngineTest {
 protected:
  static constexpr size_t kLength = 700;

  static Values read(const SmallModel& model, size_t param, const char* name,
                     size_t count = kLength) {
    return read_alone(model, param, name, count, SW_F32, model.stream);
  }
  static Values ramp(double step, size_t count = kLength) {
    Values values(count);
    for (size_t i = 0; i < count; ++i) values[i] = step * static_cast<double>(i % 64);
    return values;
  }
  static void meet(sw_comm* comm) {
    sw::check(sw_barrier(comm, nullptr));
    sw::check(sw_comm_wait(comm));
  }
  static Values norms_of(const SmallModel& model) {
    const Array norms(device(), SW_F64, Values(model.params.size()));
    sw::check(sw_engine_grad_norms(model, norms.data<double>(), model.stream));
    return norms.read(model.stream);
  }
};
RUN_ON_EACH_DEVICE(Reads);

// Rank r gives r + 1 times a ramp, so the sum is 10 ramps, and a step at a rate of 2 takes off 5.
TEST_P(Reads, GiveEveryTensorWhileTheOthersWaitOrHaveGoneOn) {
  run_connected({device(), 4, 1}, [](const Rank& rank, sw_comm* comm) {
    for (const auto& [stage, shard_ranks] : {std::pair(0, 0), {2, 0}, {2, 2}, {3, 0}, {3, 2}}) {
      SmallModel model(rank, stage, {{"w", ramp(0), {}, SW_BF16}}, {sgd(2, 0, 0.5)});
      model.options.shard_ranks = shard_ranks;
      offload(model, shard_ranks == 0 ? stage % 3 : stage - 2);
      model.create(comm);
      model.backward({ramp(rank.rank + 1)});
      if (rank.rank == 1) {
        EXPECT_TRUE(same(read(model, 0, "grad/sum"), ramp(10)));
        EXPECT_TRUE(same(read(model, 0, "master"), ramp(0)));
      }
      sw::check(sw_engine_step(model, nullptr, model.stream));
      if (rank.rank == 3) {
        EXPECT_TRUE(same(read(model, 0, "master"), ramp(-5)));
        EXPECT_TRUE(same(read(model, 0, "moment1"), ramp(2.5)));
        EXPECT_TRUE(same(read(model, 0, "grad/sum"), ramp(10)));
        EXPECT_TRUE(same(read_alone(model, 0, "weights", kLength, SW_BF16, model.stream),
                         round_to(SW_BF16, ramp(-5))));
        EXPECT_TRUE(same(read_alone(model, 0, "step", 1, SW_I64, model.stream), {1}));
      }
      sw::check(sw_engine_wait(model, nullptr));
      meet(comm);
    }
  });
}

TEST_P(Reads, OutlastTheOtherRanksEngines) {
  constexpr size_t kLarge = 1'300'000;  // Several requests for each shard.
  run_connected({device(), 3}, [](const Rank& rank, sw_comm* comm) {
    std::optional<SmallModel> model(std::in_place, rank, 3,
                                    std::vector<SmallParam>{{"w", ramp(1, kLarge)}});
    offload(*model, 1);
    model->create(comm);
    model->backward({ramp(3, kLarge)});
    model->step();
    if (rank.rank != 2) model.reset();
    meet(comm);
    if (model) {
      EXPECT_TRUE(same(read(*model, 0, "weights", kLarge), ramp(-2, kLarge)));
      EXPECT_TRUE(same(read(*model, 0, "master", kLarge), ramp(-2, kLarge)));
    }
    meet(comm);
  });
}

TEST_P(Reads, OfTheMasterIncludeWhatWasWrittenToTheWeights) {
  run_connected({device()}, [](const Rank& rank, sw_comm* comm) {
    SmallModel model(rank, 2, {{"w", Values(kLength, 1), {}, SW_BF16}});
    model.create(comm);
    model.backward({Values(kLength, 0x1p-12)});
    model.step();
    Values weights(kLength, 1);
    Values master(kLength, 1 - 0x1p-12);
    weights[3] = master[3] = weights.back() = master.back() = 7;
    model.write(0, weights);
    EXPECT_TRUE(same(read(model, 0, "master"), master));
  });
}

TEST_P(Reads, GiveEachGradientsNormOfAnyOrder) {
  // On a GPU these start and end inside blocks, or lie in one.
  const std::vector<size_t> counts = {5, 70'001, 0, 3000, 40'000};
  run_connected({device(), 3}, [&](const Rank& rank, sw_comm* comm) {
    for (const double p : {1.0, 2.0, 3.0, HUGE_VAL}) {
      const std::array names = {"a", "b", "c", "d", "e"};
      std::vector<SmallParam> params;
      std::vector<Values> gradients;
      Values expected;
      for (const size_t count : counts) {
        gradients.push_back(round_to(SW_BF16, random_values(count, count)));
        params.push_back({names.at(params.size()), Values(count)});
        std::vector<Values> alone = {gradients.back()};
        expected.push_back(3 * reference_clip(alone, clipping(0), p));
      }
      SmallModel model(rank, p == 2 ? 2 : 3, params);
      for (sw_param& param : model.params) param.unit = 0;
      model.options.bucket_bytes = 1 << 20;
      model.options.norm_type = p;
      offload(model, p == 1 ? 2 : 0);
      model.create(comm);
      model.backward(gradients);
      if (rank.rank == 1) {
        EXPECT_TRUE(close(norms_of(model), expected, 1e-6)) << p;
      }
      model.step();
    }
  });
}

TEST_P(Reads, GiveAndDropWhatARankHasNotYetReduced) {
  at_each_stage(2, [](const Rank& rank, sw_comm* comm, int stage) {
    SmallModel model(rank, stage, {{"a", ramp(0), {}, SW_BF16}, {"b", ramp(0)}});
    model.create(comm);
    sw::check(sw_engine_set_sync(model, 0));
    for (int pass = 0; pass < 2; ++pass) model.backward({ramp(rank.rank + 1), ramp(4)});
    EXPECT_TRUE(same(read(model, 0, "grad/local"), ramp(2 * (rank.rank + 1))));
    sw::check(sw_engine_drop_grad(model, rank.rank, model.stream));
    EXPECT_TRUE(same(read(model, rank.rank, "grad/local"), ramp(0)));
    sw::check(sw_engine_set_sync(model, 1));
    model.backward({});
    model.step();
    EXPECT_TRUE(same(model.tensor(0, "master"), ramp(-2)));
    EXPECT_TRUE(same(model.tensor(1, "master"), ramp(-4)));
  });
}

TEST_P(Reads, AreFollowedByEditsThatTheNormAndTheUpdateTake) {
  at_each_stage(2, [](const Rank& rank, sw_comm* comm, int stage) {
    SmallModel model(rank, stage, {{"a", Values(400)}, {"b", Values(400, 8)}}, {sgd(1, 0.5)});
    offload(model, stage % 3);
    model.create(comm);
    model.backward({Values(400, NAN), Values(400, 1)});
    sw::check(sw_engine_norm(model, nullptr, model.stream));
    const std::array<uint8_t, 2> used = {1, 0};
    sw::check(sw_engine_edit_grads(model, used.data(), model.stream));
    sw::check(sw_engine_wait(model, nullptr));
    for (const size_t param : {0, 1}) {
      const Shard sum(model, param, "grad/sum");
      sum.write(Values(sum.read(model.stream).size(), param == 0 ? 6 : 0), model.stream);
    }
    EXPECT_EQ(model.step().norm, 60);
    EXPECT_TRUE(same(norms_of(model), {120, 0}));
    EXPECT_TRUE(
        same(join({model.weights(0), model.weights(1)}), join({Values(400, -3), Values(400, 8)})));

    // The last step's sum is taken up again, and a pass adds to it.
    sw::check(sw_engine_edit_grads(model, used.data(), model.stream));
    model.backward({Values(400, 1)});
    model.step();
    EXPECT_TRUE(same(model.weights(0), Values(400, -3 + 1.5 - 4)));
  });
}

TEST_P(Reads, TellARankOfThePassesThatItHasMissed) {
  run_connected({device(), 3}, [](const Rank& rank, sw_comm* comm) {
    SmallModel model(rank, 0, {{"w", {0}}});
    model.create(comm);
    const auto has_missed = [&](uint64_t position) {
      int missed = -1;
      sw::check(sw_engine_has_missed_pass(model, position, &missed));
      return missed;
    };
    sw::check(sw_engine_announce_pass(model, 3));
    if (rank.rank == 1) sw::check(sw_engine_announce_pass(model, 7));
    meet(comm);
    EXPECT_EQ(has_missed(7), 0);
    EXPECT_EQ(has_missed(8), rank.rank == 1 ? 0 : 1);
    meet(comm);
  });
}

TEST_P(Reads, OfWhatARankCannotHaveAloneAreRefused) {
  run_connected({device(), 1}, [](const Rank& rank, sw_comm* comm) {
    SmallModel model(rank, 2, {{"w", {0}}});
    model.create(comm);
    float value = 0;
    const auto try_read = [&](const char* name, size_t bytes) {
      return sw_engine_read(model, 0, name, &value, bytes, model.stream);
    };
    EXPECT_TRUE(fails(try_read("grad", 4), SW_ERROR_ARGUMENT, {"grad/sum"}));
    EXPECT_TRUE(fails(try_read("master", 2), SW_ERROR_ARGUMENT, {"has 4 bytes", "has 2"}));
    model.add(0, {1});
    EXPECT_TRUE(fails(try_read("grad/sum", 4), SW_ERROR_ORDER, {"under way"}));
    sw::check(try_read("weights", 4));
  });
}

}  // namespace
}  // namespace shardwise::test
