#pragma once

#include "comm/communicator.hpp"

namespace shardwise {

// As the arguments of sw_gather_results.
struct Results {
  const int64_t* indices;
  const void* values;
  size_t count;
  size_t bytes_each;
  void* ordered;
  size_t samples;
  bool may_lack_some;
};

// Each rank broadcasts its results in turn, a few MiB at a time. Returns how many samples have
// none.
size_t gather_results(Communicator& comm, const Results& own);

}  // namespace shardwise
