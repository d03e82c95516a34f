// What the samplers of all ranks give.
#pragma once

#include "tests/support/device.hpp"

namespace shardwise::test {

using Hand = std::vector<int64_t>;
using Deal = std::vector<Hand>;

inline sw_sampler_options sampling(sw_shuffle shuffle, sw_remainder remainder = SW_REMAINDER_PAD,
                                   uint64_t seed = 0, size_t batch_size = 1) {
  return {sizeof(sw_sampler_options), shuffle, remainder, seed, batch_size, 0, 0};
}

inline sw_sampler_lengths lengths_of(const sw_sampler* sampler) {
  sw_sampler_lengths lengths = SW_SAMPLER_LENGTHS_INIT;
  sw::check(sw_sampler_measure(sampler, &lengths));
  return lengths;
}

inline Hand hand_of(sw_sampler* sampler) {
  Hand hand(lengths_of(sampler).samples);
  sw::check(sw_sampler_indices(sampler, 0, hand.size(), hand.data()));
  return hand;
}

inline Deal deal(
    size_t samples, int size, const sw_sampler_options& options,
    const std::function<void(sw_sampler*)>& prepare = [](sw_sampler*) {}) {
  Deal hands;
  for (int rank = 0; rank < size; ++rank) {
    const sw::Sampler sampler = sw::make_sampler(samples, rank, size, &options);
    hand_of(sampler.get());  // Reading one epoch must not fix the order of the next.
    prepare(sampler.get());
    hands.push_back(hand_of(sampler.get()));
  }
  return hands;
}

inline auto at_epoch(uint64_t epoch) {
  return [=](sw_sampler* sampler) { sw::check(sw_sampler_set_epoch(sampler, epoch)); };
}

}  // namespace shardwise::test
