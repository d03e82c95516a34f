#pragma once

#include <cstddef>
#include <vector>

namespace shardwise::bench {

// The elements of each tensor of GPT-2 small, 124 million in all.
inline std::vector<size_t> gpt2_counts(int layers = 12, size_t words = 50257, size_t width = 768) {
  std::vector<size_t> counts = {words * width, 1024 * width, width, width};
  for (int layer = 0; layer < layers; ++layer) {
    for (const size_t multiple : {3, 1, 4, 4}) counts.push_back(multiple * width * width);
    for (const size_t multiple : {1, 1, 3, 1, 1, 1, 4, 1}) counts.push_back(multiple * width);
  }
  return counts;
}

}  // namespace shardwise::bench
