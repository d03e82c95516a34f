#include "tests/engine/training.hpp"

#include <atomic>

namespace shardwise::test {
namespace {

// Holds every run that it is shown, in any process, to the bits of the first.
class SameBits {
 public:
  void expect(const History& history) const {
    const Bytes bytes = encode(SW_F64, join(history.weights));
    const size_t hash =
        std::hash<std::string_view>()({reinterpret_cast<const char*>(bytes.data()), bytes.size()});
    size_t first = 0;
    if (!first_->compare_exchange_strong(first, hash)) {
      EXPECT_EQ(hash, first) << "the weights differ from another rank's or run's";
    }
  }

 private:
  std::shared_ptr<std::atomic<size_t>> first_ = make_visible_to_ranks<std::atomic<size_t>>();
};

class Training : public OnEachDevice {
 protected:
  // At every stage, and with each rank held back in turn.
  static void expect_reference(Scenario scenario, int ranks) {
    for (scenario.stage = 0; scenario.stage <= (scenario.write_back ? 2 : 3); ++scenario.stage) {
      const History expected = train_reference(scenario, ranks);
      SCOPED_TRACE("stage " + std::to_string(scenario.stage));
      const SameBits bits;
      run_staggered({device(), ranks}, [&](const Rank& rank, sw_comm* comm) {
        const History actual = train(scenario, rank, comm);
        expect_close(scenario, actual, expected);
        bits.expect(actual);
      });
    }
  }
};
RUN_ON_EACH_DEVICE(Training);

TEST_P(Training, MatchesTheReferenceAndRepeatsBitForBit) {
  Scenario scenario;
  scenario.clip = clipping(85);  // It clips the early steps only.
  const auto norms = train_reference(scenario, 2).norms;
  ASSERT_GT(norms.front(), 85 + 5);
  ASSERT_LT(norms.back(), 85);
  for (const int ranks : {1, 1, 2, 3, 4}) {
    scenario.own_stream = ranks % 2 == 0;
    expect_reference(scenario, ranks);
  }
}

TEST_P(Training, MatchesTheReferenceOnEightRanks) {
  run_connected({device(), 8, 2}, [](const Rank& rank, sw_comm* comm) {
    for (const int stage : {0, 1, 2, 3}) {
      Scenario scenario{.stage = stage, .clip = clipping(30), .steps = 2};
      scenario.shard_ranks = stage == 2 ? 4 : 0;
      expect_close(scenario, train(scenario, rank, comm), train_reference(scenario, rank.size));
    }
  });
}

// Over p2p, each of a reduction's few blocks then has more than one turn.
TEST_P(Training, MatchesTheReferenceOnALargeTensor) {
  const Scenario scenario{.params = {{2'300'001, SW_BF16}}, .clip = clipping(100), .steps = 1};
  const History expected = train_reference(scenario, 2);
  run_connected({device()}, [&](const Rank& rank, sw_comm* comm) {
    expect_close(scenario, train(scenario, rank, comm), expected);
  });
}

TEST_P(Training, TakesNormAndUpdateApartForAnyNorm) {
  Scenario scenario{.steps = 3, .separate_norm = true};
  for (const double p : {1.0, 3.0, HUGE_VAL}) {
    scenario.norm_type = p;
    scenario.clip = clipping(2, p > 1 ? 0.5 : 0);
    scenario.own_stream = p == 3;
    expect_reference(scenario, 2);
  }
}

TEST_P(Training, TakesGradientsInAnyOrderOverSeveralPassesWithSomeMissing) {
  expect_reference({.clip = clipping(30),
                    .steps = 4,
                    .passes = 2,
                    .unused = 0.7,
                    .shuffled = true,
                    .own_stream = true},
                   3);
}

TEST_P(Training, KeepsMasterWeightsForSixteenBitParametersAndWritesBack) {
  // Each step is too small to move a bf16 weight by itself.
  expect_reference({.params = {{900, SW_BF16}, {70}, {2500, SW_F16}, {1000, SW_BF16}},
                    .groups = {adamw(0.002, 0.1)},
                    .steps = 10,
                    .write_back = true},
                   2);
}

TEST(HostTraining, HasTheSameBitsAtEveryStageAndBucketSizeWithoutClipping) {
  for (const int ranks : {1, 2, 3, 4}) {
    const SameBits bits;
    run_connected({SW_DEVICE_HOST, ranks}, [&](const Rank& rank, sw_comm* comm) {
      for (const int stage : {0, 1, 2, 3}) {
        for (const size_t bucket_bytes : {1, 3000, 1 << 20}) {
          bits.expect(train({.stage = stage, .bucket_bytes = bucket_bytes}, rank, comm));
        }
      }
    });
  }
}

TEST(HostTraining, MatchesTheReferenceOnBucketsLargeEnoughForThreads) {
  const Scenario scenario{.params = {{1'100'001}, {70'001}, {600'000}},
                          .bucket_bytes = 3 << 20,
                          .clip = clipping(100),
                          .steps = 2};
  const History expected = train_reference(scenario, 2);
  run_ranks({}, [&](const Rank& rank) {
    setenv("SHARDWISE_THREADS", "3", 1);
    expect_close(scenario, train(scenario, rank, rank.connect().get()), expected);
  });
}

}  // namespace
}  // namespace shardwise::test
