// A checksum of device memory that can be computed in parts, in any order, and then added up.
//
// It is the sum, modulo 2^64, of a term for each 8-byte word. As in the NH hash, the term is the
// product of the word's halves, each offset by a key. The keys follow from the word's position, so
// words that change places change the sum. It finds accidents, and is no defence against an
// attacker.
#pragma once

#include "core/buffer.hpp"

namespace shardwise {

struct Checksum {
  // The keys of a word are its position times these.
  static constexpr uint32_t kLowKey = 0x9E3779B1;
  static constexpr uint32_t kHighKey = 0x85EBCA77;

  const uint64_t* words = nullptr;
  size_t count = 0;
  // The position of the first word. Position 0 has no keys, so a whole buffer starts at 1.
  size_t position = 1;
  // The checksum times `factor` is added to `*total`, atomically.
  uint64_t factor = 1;
  uint64_t* total = nullptr;
  // Unless it is null, this is taken away from `*total`. There is then at least one word.
  const uint64_t* expected = nullptr;

  SW_HOST_DEVICE uint64_t term(uint64_t word, size_t index) const {
    const auto at = static_cast<uint32_t>(position + index);
    const uint32_t low = static_cast<uint32_t>(word) + at * kLowKey;
    const uint32_t high = static_cast<uint32_t>(word >> 32) + at * kHighKey;
    return uint64_t{low} * high;
  }
};

}  // namespace shardwise
