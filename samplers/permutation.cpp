#include "samplers/permutation.hpp"

#include <numeric>
#include <random>

namespace shardwise {

std::vector<int64_t> torch_permutation(uint64_t count, uint64_t seed) {
  std::mt19937 generator(static_cast<uint32_t>(seed));
  std::vector<int64_t> order(count);
  // From this size on, the remainders of 32-bit draws would be too uneven.
  constexpr uint64_t kWideDraws = UINT32_MAX / 20;
  if (count < kWideDraws) {
    std::iota(order.begin(), order.end(), 0);
    for (uint64_t i = 0; i + 1 < count; ++i)
      std::swap(order[i], order[i + generator() % (count - i)]);
    return order;
  }
  for (uint64_t i = 0; i < count; ++i) {
    const uint64_t high = generator();
    const uint64_t place = (high << 32 | generator()) % (i + 1);
    order[i] = order[place];
    order[place] = static_cast<int64_t>(i);
  }
  return order;
}

}  // namespace shardwise
