// Acquiring units, and scopes of whole weights.
#include "tests/engine/small_model.hpp"

namespace shardwise::test {
namespace {

using Gathering = EngineTest;
RUN_ON_EACH_DEVICE(Gathering);

std::vector<SmallParam> three_layers() {
  return {{"a", Values(200, 1)}, {"b", Values(200, 2)}, {"c", Values(200, 3)}};
}

void pass_through(const SmallModel& model, sw_pass pass, const std::vector<size_t>& units) {
  for (const size_t unit : units) {
    model.acquire(unit, pass);
    model.release(unit, pass);
  }
}

// Of a step that takes these units forward and then backward.
uint64_t count_gathers(const SmallModel& model, std::vector<size_t> units) {
  const uint64_t before = model.phase(SW_PHASE_GATHER).count;
  pass_through(model, SW_FORWARD, units);
  std::reverse(units.begin(), units.end());
  pass_through(model, SW_BACKWARD, units);
  sw::check(sw_engine_backward_end(model, model.stream));
  model.step();
  return model.phase(SW_PHASE_GATHER).count - before;
}

// f(x) = w x, with the outputs f(f(3)) and f(5).
TEST_P(Gathering, AddsUpTheGradientsOfAUnitThatIsCalledSeveralTimes) {
  at_each_stage(2, [](const Rank& rank, sw_comm* comm, int stage) {
    for (const bool recomputes : {false, true}) {
      SmallModel model(rank, stage, {{"w", {2}}});
      model.options.poison = 1;
      model.create(comm);
      const auto f = [&](double x) { return model.weights(0)[0] * x; };
      const auto f_backward = [&](double x, double dy) {
        model.acquire(0, SW_BACKWARD);
        if (recomputes) f(x);
        model.give(0, {x * dy});
        const double dx = model.read(0)[0] * dy;
        model.release(0, SW_BACKWARD);
        return dx;
      };
      const double inner = f(3);
      EXPECT_EQ(f(inner) + f(5), 22);
      for (const bool is_nested : {recomputes, !recomputes}) {
        is_nested ? f_backward(3, f_backward(inner, 1)) : f_backward(5, 1);
        sw::check(sw_engine_backward_end(model, model.stream));
      }
      EXPECT_EQ(model.step().norm, 17);
      EXPECT_TRUE(same(model.weights(0), {2 - 17}));
    }
  });
}

TEST_P(Gathering, GathersAgainOnlyWhatIsResharded) {
  run_connected({device()}, [](const Rank& rank, sw_comm* comm) {
    using Reshards = std::array<int32_t, 3>;
    for (const auto& [reshards, gathers] :
         {std::pair(Reshards{1, 1, 1}, 6), std::pair(Reshards{0, 1, 1}, 5),
          std::pair(Reshards{0, 0, 0}, 3)}) {
      SmallModel model(rank, 3, three_layers());
      model.options.prefetch = 0;
      model.options.reshard_units = reshards.data();
      model.create(comm);
      for (int step = 0; step < 2; ++step) EXPECT_EQ(count_gathers(model, {0, 1, 2}), gathers);
    }
  });
}

TEST_P(Gathering, LearnsWhatToPrefetch) {
  run_connected({device()}, [](const Rank& rank, sw_comm* comm) {
    SmallModel model(rank, 3, three_layers());
    model.create(comm);
    const std::vector<size_t> units = {1, 0, 2, 0};
    EXPECT_GT(count_gathers(model, units), 7);
    // The last unit forward is the first backward, and stays.
    EXPECT_EQ(count_gathers(model, units), 7);
    const uint64_t before = model.phase(SW_PHASE_GATHER).count;
    for (uint64_t i = 0; i < 3; ++i) {
      pass_through(model, SW_FORWARD, {units[i]});
      EXPECT_EQ(model.phase(SW_PHASE_GATHER).count - before, i + 2);
    }
  });
}

TEST_P(Gathering, PutsAUnitWhereTheCallerSays) {
  run_staggered({device()}, [](const Rank& rank, sw_comm* comm) {
    SmallModel model(rank, 3, {{"a", {1, 2, 3}, {}, SW_BF16}, {"b", {4, 5}}});
    model.params[1].unit = 0;
    model.create(comm);
    size_t offset = 0;
    size_t bytes = 0;
    sw::check(sw_engine_locate(model, 1, &offset, &bytes));
    const Array own(device(), SW_U8, Values(bytes));
    const Array other(device(), SW_U8, Values(bytes));
    for (const sw_pass pass : {SW_FORWARD, SW_BACKWARD}) {
      void* address = nullptr;
      sw::check(sw_engine_acquire(model, 0, pass, own.data(), &address, model.stream));
      EXPECT_EQ(address, own.data());
      EXPECT_EQ(model.address(1), own.data(offset));
      EXPECT_TRUE(same(join({model.read(0), model.read(1)}), {1, 2, 3, 4, 5}));
      EXPECT_TRUE(fails(sw_engine_acquire(model, 0, pass, other.data(), nullptr, model.stream),
                        SW_ERROR_ARGUMENT, {"acquired already"}));
      model.release(0, pass);
      model.stream.write(own.data(), Bytes(bytes));
    }
    model.stream.sync();
  });
}

TEST_P(Gathering, PoisonsWhatItHasReleasedIfAskedTo) {
  run_connected({device()}, [](const Rank& rank, sw_comm* comm) {
    SmallModel model(rank, 3, {{"w", {1}}});
    model.options.prefetch = 0;
    model.options.poison = 1;
    model.create(comm);
    model.acquire(0, SW_FORWARD);
    const void* stale = model.address(0);
    model.release(0, SW_FORWARD);
    sw::check(sw_engine_wait(model, nullptr));
    EXPECT_TRUE(same(decode(SW_F32, model.stream.read(stale, 4)), {NAN}));
  });
}

TEST_P(Gathering, HoldsOnlyWeightsForInference) {
  run_staggered({device()}, [](const Rank& rank, sw_comm* comm) {
    for (const int stage : {0, 3}) {
      SmallModel model(rank, stage, {{"a", Values(256, 1), {}, SW_BF16}, {"b", Values(256, 2)}},
                       {adamw(1, 0)});
      model.options.inference = 1;
      model.create(comm);
      for (const size_t param : {0, 1, 0, 1}) {
        EXPECT_TRUE(same(model.weights(param), Values(256, 1.0 + param)));
      }
      EXPECT_EQ(model.memory().weights, stage == 0 ? 256 * 6 : 128 * 6);
      EXPECT_EQ(model.memory().gradients + model.memory().optimizer, 0);
      EXPECT_TRUE(fails(sw_engine_backward_end(model, nullptr), SW_ERROR_ORDER, {"inference"}));
    }
  });
}

TEST_P(Gathering, InitializesUnitByUnitFromRankZero) {
  at_each_stage(3, [](const Rank& rank, sw_comm* comm, int stage) {
    SmallModel model(rank, stage, {{"a", Values(300), {}, SW_F16}, {"b", Values(300)}});
    for (sw_param& param : model.params) param.data = nullptr;
    model.options.reshard_after_forward = stage == 3 ? 0 : 1;
    model.create(comm);
    const size_t buffers = model.memory().buffers;
    for (const size_t unit : {0, 1}) {
      EXPECT_TRUE(same(model.weights(unit), Values(300)));
      sw::check(sw_engine_gather_begin(model, unit, 1, model.stream));
      model.write(unit, random_values(unit + 10 * rank.rank, 300, SW_F16));
      void* other = nullptr;
      EXPECT_EQ(sw_engine_weights(model, 1 - unit, &other), stage == 3 ? SW_ERROR_ORDER : SW_OK);
      sw::check(sw_engine_gather_end(model, model.stream));
    }
    EXPECT_EQ(model.memory().buffers, buffers);
    for (const size_t unit : {0, 1}) {
      EXPECT_TRUE(same(model.weights(unit), random_values(unit, 300, SW_F16)));
      EXPECT_TRUE(same(model.tensor(unit, "master"), random_values(unit, 300, SW_F16)));
    }
  });
}

TEST_P(Gathering, KeepsTheMastersPrecisionWhereAScopeChangesNothing) {
  at_each_stage(2, [](const Rank& rank, sw_comm* comm, int stage) {
    for (const int level : offloads()) {
      SmallModel model(rank, stage,
                       {{"w", Values(100, 1), {}, SW_BF16}, {"tied", Values(100), {}, SW_BF16}});
      model.params[1].tied_to = "w";
      model.params[1].data = nullptr;
      offload(model, level);
      model.create(comm);
      model.backward({Values(100, 0x1p-12)});
      model.step();
      Values weights(100, 1);
      Values master(100, 1 - 0x1p-12);
      weights[3] = master[3] = weights[99] = master[99] = 7;
      sw::check(sw_engine_gather_begin(model, SW_ALL_UNITS, 1, model.stream));
      EXPECT_TRUE(same(model.read(1), Values(100, 1)));
      model.write(0, weights);
      sw::check(sw_engine_gather_end(model, model.stream));
      EXPECT_TRUE(same(model.weights(1), weights));
      EXPECT_TRUE(same(model.tensor(1, "master"), master));
    }
  });
}

}  // namespace
}  // namespace shardwise::test
