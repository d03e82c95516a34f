// Permutations of the numbers below a count. Saved sampler states depend on them, so they must
// never change.
#pragma once

#include <cstdint>
#include <memory>

namespace shardwise {

// The kinds of permutation, with the values of sw_shuffle.
enum class ShuffleKind : uint8_t { kNone, kTorch, kStateless };

class Shuffle {
 public:
  virtual ~Shuffle() = default;
  virtual uint64_t at(uint64_t position) = 0;
};

// Throws if this machine could not hold such a shuffle.
void check_shuffle(ShuffleKind kind, uint64_t count);
std::unique_ptr<Shuffle> make_shuffle(ShuffleKind kind, uint64_t count, uint64_t seed,
                                      uint64_t epoch);

}  // namespace shardwise
