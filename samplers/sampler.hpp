#pragma once

#include <optional>
#include <vector>

#include "samplers/shuffle.hpp"

namespace shardwise {

// As sw_remainder.
enum class Remainder : uint8_t { kPad, kDrop, kUneven };

// As sw_sampler, whose functions say what each method does.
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
  // Both return the size of the batch.
  size_t batch(size_t index, int64_t* out);
  size_t next_batch(int64_t* out);

  State save(uint64_t epoch, size_t batches) const;
  void resume(const State& state);

 private:
  bool awaits_sequence() const { return checksum_ != 0 && !sequence_; }
  void expect_sequence() const;
  // Where the current epoch started or was resumed.
  State origin() const;
  size_t length(const State& from, size_t rank) const;
  size_t batches_of(size_t length) const;

  size_t samples_;
  size_t rank_;
  size_t size_;
  Options options_;
  uint64_t epoch_ = 0;
  // Where in the epoch's order the dealing starts.
  size_t start_ = 0;
  size_t handed_out_ = 0;
  // Made when it is first needed.
  std::unique_ptr<Shuffle> shuffle_;
  std::optional<std::vector<int64_t>> sequence_;
  // Of the latest sequence, or of the one that a resumed state had. 0 if there never was one.
  uint64_t checksum_ = 0;
  std::optional<State> previous_;
};

}  // namespace shardwise
