// The shuffles here are those of PyTorch 2.16's DistributedSampler.
#include "tests/support/device.hpp"

namespace shardwise::test {
namespace {

using Deal = std::vector<std::vector<int64_t>>;

Deal deal(size_t samples, int size, bool shuffle, bool drop_last = false, uint64_t seed = 0,
          uint64_t epoch = 0) {
  const sw_sampler_options options{sizeof options, shuffle, drop_last, seed};
  Deal hands;
  for (int rank = 0; rank < size; ++rank) {
    const sw::Sampler sampler = sw::make_sampler(samples, rank, size, &options);
    std::vector<int64_t>& hand = hands.emplace_back(sw_sampler_length(sampler.get()));
    // Reading one epoch must not fix the order of the next.
    for (const uint64_t each : {epoch + 1, epoch}) {
      sw::check(sw_sampler_set_epoch(sampler.get(), each));
      sw::check(sw_sampler_indices(sampler.get(), 0, hand.size(), hand.data()));
    }
  }
  return hands;
}

TEST(DistributedSampler, PadsFromTheStartOrDropsTheTail) {
  EXPECT_EQ(deal(5, 3, false), (Deal{{0, 3}, {1, 4}, {2, 0}}));
  EXPECT_EQ(deal(5, 3, false, true), (Deal{{0}, {1}, {2}}));
  EXPECT_EQ(deal(2, 5, false), (Deal{{0}, {1}, {0}, {1}, {0}}));
  EXPECT_EQ(deal(2, 3, true, true), Deal(3));
  EXPECT_EQ(deal(0, 2, true), Deal(2));
}

TEST(DistributedSampler, ShufflesAsPyTorchDoes) {
  const Deal expected = {{2, 8, 0, 7}, {6, 4, 9, 2}, {1, 5, 3, 6}};
  EXPECT_EQ(deal(10, 3, true, false, 42), expected);
  EXPECT_EQ(deal(10, 3, true, false, 40, 2), expected);
  EXPECT_EQ(deal(10, 3, true, false, 42 + (uint64_t{1} << 32)), expected);
  EXPECT_EQ(deal(10, 3, true, true, 42, 1), (Deal{{8, 0, 6}, {4, 5, 7}, {9, 1, 2}}));
}

TEST(DistributedSampler, ShufflesAsPyTorchDoesWhereItsAlgorithmChanges) {
  const sw::Sampler sampler = sw::make_sampler(214'748'364, 0, 1);
  std::vector<int64_t> first(3);
  sw::check(sw_sampler_indices(sampler.get(), 0, first.size(), first.data()));
  EXPECT_EQ(first, (std::vector<int64_t>{180140102, 136514640, 18739608}));
}

TEST(DistributedSampler, ReachesAnyPositionOfAHugeEpochAndNoneBeyondIt) {
  constexpr size_t kSamples = size_t{1} << 62;
  const sw_sampler_options plain{sizeof plain, 0, 0, 0};
  const sw::Sampler sampler = sw::make_sampler(kSamples, 3, 4, &plain);
  int64_t index = 0;
  sw::check(sw_sampler_indices(sampler.get(), kSamples / 4 - 1, 1, &index));
  EXPECT_EQ(index, kSamples - 1);
  EXPECT_TRUE(fails(sw_sampler_indices(sampler.get(), kSamples / 4, 1, &index), SW_ERROR_ARGUMENT));

  sw_sampler* refused = nullptr;
  EXPECT_TRUE(fails(sw_sampler_create(kSamples, 0, 1, nullptr, &refused), SW_ERROR_MEMORY));
  EXPECT_TRUE(fails(sw_sampler_create(SIZE_MAX, 0, 1, &plain, &refused), SW_ERROR_ARGUMENT));
  EXPECT_TRUE(fails(sw_sampler_create(5, 2, 2, nullptr, &refused), SW_ERROR_ARGUMENT, {"rank 2"}));
}

}  // namespace
}  // namespace shardwise::test
