#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace shardwise {

// Deals an epoch's order of the samples out to the ranks, like cards.
class DistributedSampler {
 public:
  struct Options {
    bool shuffle;
    bool drop_last;
    uint64_t seed;
  };

  DistributedSampler(size_t samples, int rank, int size, Options options);

  void set_epoch(uint64_t epoch);
  size_t length() const;
  void indices(size_t first, std::span<int64_t> out);

 private:
  size_t samples_;
  size_t rank_;
  size_t size_;
  Options options_;
  uint64_t epoch_ = 0;
  // The epoch's shuffle, made when it is first needed.
  std::vector<int64_t> order_;
};

}  // namespace shardwise
