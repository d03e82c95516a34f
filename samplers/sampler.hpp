// Divides the samples of each epoch among the ranks, with no communication.
//
// Every rank computes the same order of the samples from the seed and the epoch. With W ranks, rank
// r takes positions start + r, start + r + W, and so on, where `start` is 0 unless the epoch was
// resumed. The ranks together have therefore always consumed a prefix of the order. So a saved
// state needs only the length of that prefix, and can be resumed with any number of ranks or batch
// size.
#pragma once

#include <optional>
#include <vector>

#include "samplers/shuffle.hpp"

namespace shardwise {

// What happens to the samples that do not divide among the ranks, as sw_remainder.
enum class Remainder : uint8_t { kPad, kDrop, kUneven };

// The object behind sw_sampler, whose functions say what each method does.
class Sampler {
 public:
  struct Options {
    ShuffleKind shuffle;
    Remainder remainder;
    uint64_t seed;
    size_t batch_size;
    bool drop_last_batch;
  };
  struct State {
    uint64_t epoch;
    uint64_t position;
    uint64_t samples;
    uint64_t seed;
    uint64_t shuffle;
    uint64_t sequence;
  };

  Sampler(size_t samples, int rank, int size, Options options);

  void set_epoch(uint64_t epoch);
  void wrap(std::vector<int64_t> sequence);

  size_t rank() const { return rank_; }
  size_t length(size_t rank) const;
  size_t batch_count(size_t rank) const;
  size_t handed_out() const { return handed_out_; }

  void indices(size_t first, size_t count, int64_t* out);
  // These write a batch's indices to `out`, and return its size.
  size_t batch(size_t index, int64_t* out);
  size_t next_batch(int64_t* out);

  State save(uint64_t epoch, size_t batches) const;
  void resume(const State& state);

 private:
  bool awaits_sequence() const { return checksum_ != 0 && !sequence_; }
  void expect_sequence() const;
  // Returns the state at which the current epoch started or was resumed.
  State origin() const;
  size_t length(const State& from, size_t rank) const;
  size_t batches_of(size_t length) const;

  size_t samples_;
  size_t rank_;
  size_t size_;
  Options options_;
  uint64_t epoch_ = 0;
  // The position in the epoch's order from which the ranks take their samples.
  size_t start_ = 0;
  size_t handed_out_ = 0;
  // The epoch's order, which is made when it is first needed.
  std::unique_ptr<Shuffle> shuffle_;
  std::optional<std::vector<int64_t>> sequence_;
  // The checksum of the latest sequence, or of a resumed state's. 0 if there never was one.
  uint64_t checksum_ = 0;
  std::optional<State> previous_;
};

}  // namespace shardwise
