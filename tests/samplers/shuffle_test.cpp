#include <cmath>
#include <map>
#include <numeric>

#include "tests/samplers/deal.hpp"

namespace shardwise::test {
namespace {

constexpr size_t kHuge = size_t{1} << 62;

sw::Sampler stateless(size_t samples, uint64_t seed, uint64_t epoch = 0) {
  const sw_sampler_options options = sampling(SW_SHUFFLE_STATELESS, SW_REMAINDER_PAD, seed);
  sw::Sampler sampler = sw::make_sampler(samples, 0, 1, &options);
  sw::check(sw_sampler_set_epoch(sampler.get(), epoch));
  return sampler;
}

Hand some(const sw::Sampler& sampler, size_t first, size_t count) {
  Hand hand(count);
  sw::check(sw_sampler_indices(sampler.get(), first, count, hand.data()));
  return hand;
}

// Pearson's test, five standard deviations wide, that `cells` outcomes are equally likely.
testing::AssertionResult is_uniform(const std::map<Hand, double>& counts, double cells) {
  double trials = 0;
  double squares = 0;
  for (const auto& [outcome, count] : counts) trials += count, squares += count * count;
  const double excess = squares * cells / trials - trials - (cells - 1);
  if (excess < 5 * std::sqrt(2 * (cells - 1)) + 5) return testing::AssertionSuccess();
  return testing::AssertionFailure() << "chi-squared is " << excess << " above its mean";
}

TEST(TorchShuffle, IsPyTorchsWhereItsAlgorithmChanges) {
  EXPECT_EQ(some(sw::make_sampler(214'748'364, 0, 1), 0, 3),
            (Hand{180140102, 136514640, 18739608}));
}

// Saved states depend on these, which are from a separate implementation in Python.
TEST(StatelessShuffle, NeverChanges) {
  EXPECT_EQ(hand_of(stateless(10, 42, 1).get()), (Hand{5, 7, 6, 3, 4, 1, 2, 9, 8, 0}));
  EXPECT_EQ(some(stateless(kHuge, 7), 0, 1), Hand{949816722960039978});
  EXPECT_EQ(some(stateless(kHuge, 7), kHuge - 1, 1), Hand{1241427075075059666});
}

TEST(StatelessShuffle, IsAPermutation) {
  for (size_t samples = 0; samples < 70'000; samples += samples < 130 ? 1 : samples) {
    Hand order = hand_of(stateless(samples, samples).get());
    std::sort(order.begin(), order.end());
    Hand all(samples);
    std::iota(all.begin(), all.end(), 0);
    ASSERT_EQ(order, all);
  }
}

TEST(StatelessShuffle, GivesEachOrderOfATinySetEquallyOften) {
  for (size_t samples = 2, orders = 2; samples <= 6; orders *= ++samples) {
    std::map<Hand, double> by_seed;
    std::map<Hand, double> by_epoch;
    for (uint64_t trial = 0; trial < 20'000; ++trial) {
      ++by_seed[hand_of(stateless(samples, trial).get())];
      ++by_epoch[hand_of(stateless(samples, 0, trial).get())];
    }
    EXPECT_TRUE(is_uniform(by_seed, orders)) << samples;
    EXPECT_TRUE(is_uniform(by_epoch, orders)) << samples;
  }
}

TEST(StatelessShuffle, PutsNeighboursAnywhereInALargeSet) {
  for (const size_t samples : {size_t{16} * 1001, size_t{48} << 30, size_t{3} << 60, kHuge}) {
    const auto part = static_cast<int64_t>(samples / 16);
    std::map<Hand, double> high;
    std::map<Hand, double> low;
    std::map<Hand, double> across_seeds;
    const Hand order = some(stateless(samples, 3), 0, 16'000);
    for (size_t i = 0; i < order.size(); i += 2) {
      ++high[{order[i] / part, order[i + 1] / part}];
      ++low[{order[i] % 16, order[i + 1] % 16}];
      const Hand pair = some(stateless(samples, i), 0, 2);
      ++across_seeds[{pair[0] / part, pair[1] / part}];
    }
    for (const auto* counts : {&high, &low, &across_seeds})
      EXPECT_TRUE(is_uniform(*counts, 256)) << samples;
  }
}

}  // namespace
}  // namespace shardwise::test
