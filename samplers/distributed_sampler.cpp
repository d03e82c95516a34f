#include "samplers/distributed_sampler.hpp"

#include "core/buffer.hpp"
#include "core/host/cores.hpp"
#include "samplers/permutation.hpp"

namespace shardwise {

DistributedSampler::DistributedSampler(size_t samples, int rank, int size, Options options)
    : samples_(samples), rank_(rank), size_(size), options_(options) {
  require(rank >= 0 && rank < size, "rank ", rank, " is not one of ", size, " ranks");
  require(samples <= size_t{1} << 62, samples, " samples are past the limit of 2^62");
  if (options.shuffle && samples > machine_memory() / sizeof(int64_t)) {
    fail(Status::kMemory, "shuffling ", samples, " samples takes 8 bytes for each, and this ",
         "machine has ", machine_memory());
  }
}

void DistributedSampler::set_epoch(uint64_t epoch) {
  if (epoch != epoch_) order_ = std::vector<int64_t>();
  epoch_ = epoch;
}

size_t DistributedSampler::length() const {
  return options_.drop_last ? samples_ / size_ : divide_up(samples_, size_);
}

void DistributedSampler::indices(size_t first, std::span<int64_t> out) {
  require(first <= length() && out.size() <= length() - first, out.size(),
          " indices from position ", first, " are past the end of an epoch of ", length());
  if (options_.shuffle && order_.empty()) {
    order_ = torch_permutation(samples_, options_.seed + epoch_);
  }
  for (size_t i = 0; i < out.size(); ++i) {
    const size_t position = ((first + i) * size_ + rank_) % samples_;  // Padding starts over.
    out[i] = options_.shuffle ? order_[position] : static_cast<int64_t>(position);
  }
}

}  // namespace shardwise
