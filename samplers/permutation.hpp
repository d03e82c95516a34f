#pragma once

#include <cstdint>
#include <vector>

namespace shardwise {

// What torch.randperm(count) gives from a CPU generator with this seed.
std::vector<int64_t> torch_permutation(uint64_t count, uint64_t seed);

}  // namespace shardwise
