// Steps that are skipped, and parameters that go unused.
#include "tests/engine/small_model.hpp"

namespace shardwise::test {
namespace {

using Skips = EngineTest;
RUN_ON_EACH_DEVICE(Skips);

// The tests' streams are not the null one, so an error comes so many steps after its cause.
constexpr int kLag = 8;

// Takes steps with gradient 1, or with NaN on rank 1, and returns the number of the first to fail.
int first_refused(const Rank& rank, const SmallModel& model, int steps,
                  const std::function<bool(int)>& is_bad) {
  for (int step = 1; step <= steps; ++step) {
    model.backward({{rank.rank == 1 && is_bad(step) ? NAN : 1.0}});
    const sw_status status = sw_engine_step(model, nullptr, model.stream);
    if (status == SW_ERROR_DIVERGED) return step;
    sw::check(status);
  }
  return 0;
}

TEST_P(Skips, AreCountedInTheLogAndARunOfThemIsAnErrorOnAllRanks) {
  run_connected({device()}, [&](const Rank& rank, sw_comm* comm) {
    SmallModel model(rank, 2, {{"w", {0}}});
    model.options.max_skips = 3;
    model.create(comm);
    testing::internal::CaptureStderr();
    const auto is_bad = [](int step) { return step == 2 || step == 3 || step >= 6; };
    EXPECT_EQ(first_refused(rank, model, 30, is_bad), 8 + kLag);
    EXPECT_NE(std::string(sw_last_error()).find("3 steps in a row"), std::string::npos);
    sw::check(sw_engine_wait(model, nullptr));
    const std::string log = testing::internal::GetCapturedStderr();
    EXPECT_EQ(std::ranges::count(log, '\n'), rank.pick({12, 0})) << log;
    EXPECT_EQ(log.find("step 3 was skipped") != log.npos && log.find("12 of 15") != log.npos,
              rank.rank == 0);
    EXPECT_TRUE(same(model.weights(0), {-3}));
  });
}

TEST_P(Skips, ThatLowerTheLossScaleAreAnErrorOnlyAtItsFloor) {
  run_connected({device()}, [&](const Rank& rank, sw_comm* comm) {
    for (const double floor : {0, 16}) {
      SmallModel model(rank, 2, {{"w", {0}}});
      const sw_scaler scaler = {sizeof scaler, 1024, 2, 0.5, 2000};
      model.options.scaler = &scaler;
      model.options.max_skips = 2;
      model.options.min_loss_scale = floor;
      model.create(comm);
      // Step n has a scale of 2^(11 - n).
      EXPECT_EQ(first_refused(rank, model, 30, [](int /*step*/) { return true; }),
                (floor == 0 ? 11 : 7) + kLag);
      EXPECT_NE(std::string(sw_last_error()).find("min_loss_scale"), std::string::npos);
    }
  });
}

TEST_P(Skips, OfOneParameterAreKnownToEveryRankThatAsks) {
  at_each_stage(2, [&](const Rank& rank, sw_comm* comm, int stage) {
    SmallModel model(rank, stage, {{"all", {0}}, {"one", {0}}, {"none", {0}}, {"unasked", {0}}});
    model.create(comm);
    for (const size_t param : {0, 3}) model.add(param, {1});
    if (rank.rank == 1) model.add(1, {1});
    sw::check(model.try_end());
    std::array<uint8_t, 4> used = {1, 1, 1, 0};
    sw::check(sw_engine_find_used(model, used.data(), model.stream));
    EXPECT_EQ(used, (std::array<uint8_t, 4>{1, 1, 0, 0}));
  });
}

}  // namespace
}  // namespace shardwise::test
