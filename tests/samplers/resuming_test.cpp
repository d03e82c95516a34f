#include <numeric>
#include <random>

#include "tests/samplers/deal.hpp"

namespace shardwise::test {
namespace {

sw_sampler_state state_after(const sw_sampler* sampler, size_t batches, uint64_t epoch = 0) {
  sw_sampler_state state = SW_SAMPLER_STATE_INIT;
  sw::check(sw_sampler_save(sampler, epoch, batches, &state));
  return state;
}

TEST(SamplerState, CountsWhatWasConsumedAndResumesOnOtherRanks) {
  const sw_sampler_options options = sampling(SW_SHUFFLE_TORCH);
  const sw::Sampler sampler = sw::make_sampler(12, 1, 2, &options);
  Hand read_ahead(5);
  size_t count = 0;
  for (int64_t& index : read_ahead) sw::check(sw_sampler_next_batch(sampler.get(), &index, &count));
  EXPECT_EQ(Hand(read_ahead.begin(), read_ahead.begin() + 3), (Hand{0, 9, 4}));

  sw::check(sw_sampler_set_epoch(sampler.get(), 1));  // It has read ahead even that far.
  const sw_sampler_state state = state_after(sampler.get(), 3);
  const auto resume_at = [&](uint64_t epoch) {
    return [&state, epoch](sw_sampler* other) {
      sw::check(sw_sampler_resume(other, &state));
      sw::check(sw_sampler_set_epoch(other, epoch));
    };
  };
  EXPECT_EQ(deal(12, 3, options, resume_at(0)), (Deal{{2, 1}, {10, 11}, {3, 6}}));
  EXPECT_EQ(deal(12, 3, options, resume_at(1)), deal(12, 3, options, at_epoch(1)));
}

// Each job takes some of its batches, and the next has other ranks and batches.
TEST(SamplerState, LosesAndRepeatsNothingOverManyResumes) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 500; ++trial) {
    Hand sequence(random() % 60);
    std::iota(sequence.begin(), sequence.end(), 0);
    const bool wraps = trial % 2 == 0;
    const auto remainder = trial % 5 < 3 ? SW_REMAINDER_UNEVEN : SW_REMAINDER_PAD;
    std::optional<sw_sampler_state> state;
    Hand seen;
    int size = 1;
    while (!state || state->position < sequence.size()) {
      size = 1 + static_cast<int>(random() % 5);
      const auto options =
          sampling(static_cast<sw_shuffle>(trial % 3), remainder, trial, 1 + random() % 4);
      const size_t wanted = random() % 4;
      const std::optional<sw_sampler_state> before = state;
      for (int rank = 0; rank < size; ++rank) {
        const sw::Sampler sampler =
            sw::make_sampler(wraps ? 0 : sequence.size(), rank, size, &options);
        sw::check(before ? sw_sampler_resume(sampler.get(), &*before)
                         : sw_sampler_set_epoch(sampler.get(), 5));
        if (wraps)
          sw::check(sw_sampler_wrap(sampler.get(), sequence.data(), sequence.size(), nullptr));
        const size_t batches = std::min(wanted, lengths_of(sampler.get()).longest_batches);
        const Hand hand = hand_of(sampler.get());
        seen.insert(seen.end(), hand.begin(),
                    hand.begin() + std::min(hand.size(), batches * options.batch_size));
        const sw_sampler_state own = state_after(sampler.get(), batches, 5);
        ASSERT_TRUE(rank == 0 || own.position == state->position);
        state = own;
      }
    }
    ASSERT_LT(seen.size(), sequence.size() + (remainder == SW_REMAINDER_PAD ? size : 1));
    std::sort(seen.begin(), seen.end());
    seen.erase(std::unique(seen.begin(), seen.end()), seen.end());
    ASSERT_EQ(seen, sequence) << "trial " << trial;
  }
}

TEST(SamplerState, OfAnotherOrderIsRefused) {
  const sw_sampler_options options = sampling(SW_SHUFFLE_TORCH, SW_REMAINDER_PAD, 1);
  const sw::Sampler sampler = sw::make_sampler(4, 0, 1, &options);
  sw_sampler_state state = state_after(sampler.get(), 2);
  const auto refused = [&](size_t samples, const sw_sampler_options& other, const char* word) {
    return fails(sw_sampler_resume(sw::make_sampler(samples, 0, 1, &other).get(), &state),
                 SW_ERROR_ARGUMENT, {word});
  };
  EXPECT_TRUE(refused(5, options, "4 samples"));
  EXPECT_TRUE(refused(4, sampling(SW_SHUFFLE_TORCH), "seed 1"));
  EXPECT_TRUE(refused(4, sampling(SW_SHUFFLE_STATELESS, SW_REMAINDER_PAD, 1), "shuffle 1"));
  EXPECT_TRUE(fails(sw_sampler_save(sampler.get(), 0, 5, &state), SW_ERROR_ARGUMENT, {"has 4"}));
  EXPECT_TRUE(fails(sw_sampler_save(sampler.get(), 1, 0, &state), SW_ERROR_ARGUMENT, {"epoch 1"}));

  const Hand first = {1, 2, 3, 4};
  const Hand second = {1, 2, 4, 3};
  sw::check(sw_sampler_wrap(sampler.get(), first.data(), 4, nullptr));
  state = state_after(sampler.get(), 2);
  const sw::Sampler resumed = sw::make_sampler(0, 0, 1, &options);
  sw::check(sw_sampler_resume(resumed.get(), &state));
  EXPECT_TRUE(fails(sw_sampler_wrap(resumed.get(), second.data(), 4, nullptr), SW_ERROR_ARGUMENT,
                    {"not the sequence"}));
}

}  // namespace
}  // namespace shardwise::test
