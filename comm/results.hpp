// Gathers per-sample results from all ranks into the order of the samples, for sw_gather_results.
#pragma once

#include "comm/communicator.hpp"

namespace shardwise {

// One rank's arguments of sw_gather_results.
struct Results {
  const int64_t* indices;
  const void* values;
  size_t count;
  size_t bytes_each;
  void* ordered;
  size_t samples;
  bool may_lack_some;
};

// Gathers the results, and returns how many samples have none. Each rank broadcasts its own in
// turn, a few MiB at a time. If a sample has several, the first is kept.
size_t gather_results(Communicator& comm, const Results& own);

}  // namespace shardwise
