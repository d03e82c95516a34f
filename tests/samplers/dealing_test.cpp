// The shuffles here are those of PyTorch 2.16's DistributedSampler and of Lightning 2.6's
// UnrepeatedDistributedSampler.
#include "tests/samplers/deal.hpp"
#include "tests/support/ranks.hpp"

namespace shardwise::test {
namespace {

const sw_sampler_options kPadded = sampling(SW_SHUFFLE_NONE);
const sw_sampler_options kDropping = sampling(SW_SHUFFLE_NONE, SW_REMAINDER_DROP);
const sw_sampler_options kUnrepeated = sampling(SW_SHUFFLE_NONE, SW_REMAINDER_UNEVEN);

TEST(Sampler, PadsFromTheStartDropsTheTailOrIsUneven) {
  EXPECT_EQ(deal(5, 3, kPadded), (Deal{{0, 3}, {1, 4}, {2, 0}}));
  EXPECT_EQ(deal(5, 3, kDropping), (Deal{{0}, {1}, {2}}));
  EXPECT_EQ(deal(5, 3, kUnrepeated), (Deal{{0, 3}, {1, 4}, {2}}));
  EXPECT_EQ(deal(2, 5, kPadded), (Deal{{0}, {1}, {0}, {1}, {0}}));
  EXPECT_EQ(deal(2, 5, kUnrepeated), (Deal{{0}, {1}, {}, {}, {}}));
  EXPECT_EQ(deal(2, 3, kDropping), Deal(3));
  for (const sw_shuffle shuffle : {SW_SHUFFLE_NONE, SW_SHUFFLE_TORCH, SW_SHUFFLE_STATELESS}) {
    for (const sw_remainder remainder :
         {SW_REMAINDER_PAD, SW_REMAINDER_DROP, SW_REMAINDER_UNEVEN}) {
      EXPECT_EQ(deal(0, 2, sampling(shuffle, remainder)), Deal(2));
    }
  }
}

TEST(Sampler, ShufflesAsPyTorchDoes) {
  const auto padded = [](uint64_t seed) {
    return sampling(SW_SHUFFLE_TORCH, SW_REMAINDER_PAD, seed);
  };
  const Deal expected = {{2, 8, 0, 7}, {6, 4, 9, 2}, {1, 5, 3, 6}};
  EXPECT_EQ(deal(10, 3, padded(42)), expected);
  EXPECT_EQ(deal(10, 3, padded(40), at_epoch(2)), expected);
  EXPECT_EQ(deal(10, 3, padded(42 + (uint64_t{1} << 32))), expected);
  EXPECT_EQ(deal(10, 3, sampling(SW_SHUFFLE_TORCH, SW_REMAINDER_DROP, 42), at_epoch(1)),
            (Deal{{8, 0, 6}, {4, 5, 7}, {9, 1, 2}}));
  const Hand hand = deal(100'003, 7, padded(9), at_epoch(2))[5];
  ASSERT_EQ(hand.size(), 14'287);
  EXPECT_EQ((Hand{hand[0], hand[1], hand[1500], hand.end()[-2], hand.back()}),
            (Hand{36926, 98109, 81063, 19059, 28332}));
}

TEST(Sampler, IsUnrepeatedAsLightningsButHonoursTheSeed) {
  const auto unrepeated = [](uint64_t seed) {
    return sampling(SW_SHUFFLE_TORCH, SW_REMAINDER_UNEVEN, seed);
  };
  EXPECT_EQ(deal(10, 3, unrepeated(0)), (Deal{{4, 5, 0, 2}, {1, 3, 8}, {7, 9, 6}}));
  EXPECT_EQ(deal(10, 3, unrepeated(0), at_epoch(3)), (Deal{{6, 7, 1, 4}, {0, 8, 9}, {3, 5, 2}}));
  EXPECT_EQ(deal(10, 3, unrepeated(42)), (Deal{{2, 8, 0, 7}, {6, 4, 9}, {1, 5, 3}}));
  EXPECT_EQ(deal(10, 3, unrepeated(42), at_epoch(1)), (Deal{{8, 0, 6, 3}, {4, 5, 7}, {9, 1, 2}}));
}

TEST(Sampler, ReachesAnyPositionOfAHugeEpochAndNoneBeyondIt) {
  constexpr size_t kSamples = size_t{1} << 62;
  const sw::Sampler sampler = sw::make_sampler(kSamples, 3, 4, &kPadded);
  int64_t index = 0;
  sw::check(sw_sampler_indices(sampler.get(), kSamples / 4 - 1, 1, &index));
  EXPECT_EQ(index, kSamples - 1);
  EXPECT_TRUE(fails(sw_sampler_indices(sampler.get(), kSamples / 4, 1, &index), SW_ERROR_ARGUMENT));

  sw_sampler* refused = nullptr;
  const sw_sampler_options no_batch = sampling(SW_SHUFFLE_NONE, SW_REMAINDER_PAD, 0, 0);
  EXPECT_TRUE(
      fails(sw_sampler_create(kSamples, 0, 1, nullptr, &refused), SW_ERROR_MEMORY, {"STATELESS"}));
  EXPECT_TRUE(fails(sw_sampler_create(SIZE_MAX, 0, 1, &kPadded, &refused), SW_ERROR_ARGUMENT));
  EXPECT_TRUE(fails(sw_sampler_create(5, 2, 2, nullptr, &refused), SW_ERROR_ARGUMENT, {"rank 2"}));
  EXPECT_TRUE(
      fails(sw_sampler_create(5, 0, 2, &no_batch, &refused), SW_ERROR_ARGUMENT, {"batch_size"}));
}

// The next batch, or that of `index`.
Hand batch_of(sw_sampler* sampler, std::optional<size_t> index = {}) {
  Hand batch(2);
  size_t count = 0;
  sw::check(index ? sw_sampler_batch(sampler, *index, batch.data(), &count)
                  : sw_sampler_next_batch(sampler, batch.data(), &count));
  batch.resize(count);
  return batch;
}

TEST(Sampler, WrapsASequenceAndRecordsItsBatches) {
  const Hand sequence = {4, 2, 0, 3, 1};
  const std::vector<Deal> expected = {{{4, 0}, {1}}, {{2, 3}}};
  for (const int rank : {0, 1}) {
    sw_sampler_options options = sampling(SW_SHUFFLE_NONE, SW_REMAINDER_UNEVEN, 0, 2);
    const sw::Sampler sampler = sw::make_sampler(0, rank, 2, &options);
    for (const int epoch : {1, 2}) {
      sw::check(sw_sampler_wrap(sampler.get(), sequence.data(), sequence.size(), nullptr));
      Deal handed;
      for (Hand batch; !(batch = batch_of(sampler.get())).empty();) {
        handed.push_back(batch);
        EXPECT_EQ(lengths_of(sampler.get()).batches_handed_out, handed.size());
      }
      EXPECT_EQ(handed, expected[rank]);
      for (size_t i = 0; i < handed.size(); ++i) EXPECT_EQ(batch_of(sampler.get(), i), handed[i]);
      const sw_sampler_lengths n = lengths_of(sampler.get());
      EXPECT_EQ((std::array{n.samples, n.batches, n.longest_samples, n.longest_batches}),
                (std::array<size_t, 4>{3U - rank, 2U - rank, 3, 2}));

      sw::check(sw_sampler_set_epoch(sampler.get(), epoch));
      EXPECT_TRUE(fails(sw_sampler_indices(sampler.get(), 0, 0, nullptr), SW_ERROR_ORDER,
                        {"sw_sampler_wrap"}));
    }
    options.drop_last_batch = 1;
    const sw::Sampler dropping = sw::make_sampler(5, rank, 2, &options);
    EXPECT_EQ(batch_of(dropping.get()), (Hand{rank, rank + 2}));
    EXPECT_EQ(batch_of(dropping.get()), Hand());
  }
}

TEST(Sampler, ShufflesAndPadsASequenceLikeIndices) {
  const Hand sequence = {100, 101, 102, 103, 104, 105, 106, 107, 108, 109};
  EXPECT_EQ(
      deal(0, 3, sampling(SW_SHUFFLE_TORCH, SW_REMAINDER_PAD, 42),
           [&](sw_sampler* s) { sw::check(sw_sampler_wrap(s, sequence.data(), 10, nullptr)); }),
      (Deal{{102, 108, 100, 107}, {106, 104, 109, 102}, {101, 105, 103, 106}}));
}

TEST(Sampler, TakesRankZerosSequenceSoThatTheRanksCoverItOnce) {
  run_staggered({}, [](const Rank& rank, sw_comm* comm) {
    const auto own = rank.pick<Hand>({{5, 0, 3, 1, 4, 2}, {0, 5, 1, 3, 2, 4}});
    const sw::Sampler sampler = sw::make_sampler(0, rank.rank, 2, &kUnrepeated);
    sw::check(sw_sampler_wrap(sampler.get(), own.data(), own.size(), comm));
    EXPECT_EQ(hand_of(sampler.get()), rank.pick<Hand>({{5, 3, 4}, {0, 1, 2}}));
  });
}

TEST(Results, ComeBackInTheOrderOfTheDataSet) {
  run_staggered({SW_DEVICE_HOST, 3}, [](const Rank& rank, sw_comm* comm) {
    for (const size_t samples : {0, 2, 800'002}) {
      const sw_sampler_options options = sampling(SW_SHUFFLE_TORCH);
      const Hand hand = hand_of(sw::make_sampler(samples, rank.rank, 3, &options).get());
      Hand results = hand;
      for (int64_t& result : results) result = 7 * result + 1;
      Hand ordered(samples);
      sw::check(sw_gather_results(hand.data(), results.data(), hand.size(), sizeof(int64_t),
                                  rank.rank == 1 ? nullptr : ordered.data(), samples, nullptr,
                                  comm));
      for (size_t i = 0; rank.rank != 1 && i < samples; ++i) ASSERT_EQ(ordered[i], 7 * i + 1);
    }
  });
}

TEST(Results, ThatAreMissingOrOutOfRangeAreReported) {
  run_connected({}, [](const Rank& rank, sw_comm* comm) {
    const auto indices = rank.pick<Hand>({{3, 0}, {0, 2}});
    const auto results = rank.pick<std::string>({"da", "xc"});
    std::string ordered = "----";
    const auto gather = [&](size_t samples, size_t* missing) {
      return sw_gather_results(indices.data(), results.data(), 2, 1, ordered.data(), samples,
                               missing, comm);
    };
    size_t missing = 0;
    EXPECT_TRUE(fails(gather(3, &missing), SW_ERROR_ARGUMENT, {"rank 0", "index 3"}));
    EXPECT_TRUE(fails(gather(4, rank.rank == 0 ? &missing : nullptr), SW_ERROR_ARGUMENT,
                      {"first of them 1"}));
    sw::check(gather(4, &missing));
    EXPECT_EQ(ordered, "a-cd");
    EXPECT_EQ(missing, 1);
  });
}

}  // namespace
}  // namespace shardwise::test
