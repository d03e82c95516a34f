// The sampler's index arithmetic, and the saving and resuming of its position.
#include "samplers/sampler.hpp"

#include <xxhash.h>
#include "core/buffer.hpp"

namespace shardwise {
namespace {

constexpr size_t kMaxSamples = size_t{1} << 62;

}  // namespace

Sampler::Sampler(size_t samples, int rank, int size, Options options)
    : samples_(samples), rank_(rank), size_(size), options_(options) {
  require(rank >= 0 && rank < size, "rank ", rank, " is not one of ", size, " ranks");
  require(samples <= kMaxSamples, samples, " samples are past the limit of 2^62");
  require(options.batch_size >= 1 && options.batch_size <= kMaxSamples,
          "batch_size must be from 1 to 2^62, but is ", options.batch_size);
  check_shuffle(options.shuffle, samples);
}

void Sampler::set_epoch(uint64_t epoch) {
  handed_out_ = 0;
  if (epoch == epoch_) return;
  previous_ = origin();
  epoch_ = epoch;
  start_ = 0;
  shuffle_.reset();
  sequence_.reset();
}

void Sampler::wrap(std::vector<int64_t> sequence) {
  const uint64_t checksum = XXH3_64bits(sequence.data(), sequence.size() * sizeof(int64_t)) | 1;
  require(start_ == 0 || checksum == checksum_, "epoch ", epoch_,
          " was resumed midway, but this is not the sequence that it had");
  check_shuffle(options_.shuffle, sequence.size());
  checksum_ = checksum;
  samples_ = sequence.size();
  sequence_ = std::move(sequence);
  shuffle_.reset();
  handed_out_ = 0;
}

void Sampler::expect_sequence() const {
  if (!awaits_sequence()) return;
  fail(Status::kOrder, "epoch ", epoch_, " has no sequence yet: call sw_sampler_wrap first");
}

size_t Sampler::length(size_t rank) const {
  expect_sequence();
  return length(origin(), rank);
}

Sampler::State Sampler::origin() const {
  return {.epoch = epoch_,
          .position = start_,
          .samples = samples_,
          .seed = options_.seed,
          .shuffle = static_cast<uint64_t>(options_.shuffle),
          .sequence = checksum_};
}

size_t Sampler::length(const State& from, size_t rank) const {
  const size_t left = from.samples - from.position;
  if (options_.remainder == Remainder::kDrop) return left / size_;
  if (options_.remainder == Remainder::kPad) return divide_up(left, size_);
  return left / size_ + (rank < left % size_ ? 1 : 0);
}

size_t Sampler::batch_count(size_t rank) const { return batches_of(length(rank)); }

size_t Sampler::batches_of(size_t length) const {
  return options_.drop_last_batch ? length / options_.batch_size
                                  : divide_up(length, options_.batch_size);
}

void Sampler::indices(size_t first, size_t count, int64_t* out) {
  const size_t own = length(rank_);
  require(first <= own && count <= own - first, count, " indices from position ", first,
          " are past the end of an epoch of ", own);
  require(count == 0 || out != nullptr, "indices is NULL");
  if (!shuffle_) shuffle_ = make_shuffle(options_.shuffle, samples_, options_.seed, epoch_);
  for (size_t i = 0; i < count; ++i) {
    // Padding wraps round to the start of the order.
    const size_t position = (start_ + (first + i) * size_ + rank_) % samples_;
    const uint64_t index = shuffle_->at(position);
    out[i] = sequence_ ? (*sequence_)[index] : static_cast<int64_t>(index);
  }
}

size_t Sampler::batch(size_t index, int64_t* out) {
  require(index < batch_count(rank_), "there is no batch ", index, ": this rank has ",
          batch_count(rank_));
  const size_t first = index * options_.batch_size;
  const size_t count = std::min(options_.batch_size, length(rank_) - first);
  indices(first, count, out);
  return count;
}

size_t Sampler::next_batch(int64_t* out) {
  if (handed_out_ == batch_count(rank_)) return 0;
  const size_t count = batch(handed_out_, out);
  ++handed_out_;
  return count;
}

Sampler::State Sampler::save(uint64_t epoch, size_t batches) const {
  require(epoch == epoch_ || (previous_ && epoch == previous_->epoch), "epoch ", epoch,
          " is neither the current one, which is ", epoch_, ", nor the one before it");
  if (epoch == epoch_) expect_sequence();
  State state = epoch == epoch_ ? origin() : *previous_;
  const size_t longest = length(state, 0);
  require(batches <= batches_of(longest), batches,
          " batches cannot have been consumed: the longest rank has ", batches_of(longest));
  const size_t rounds = std::min(batches * options_.batch_size, longest);
  state.position = std::min(state.samples, state.position + rounds * size_);
  return state;
}

void Sampler::resume(const State& state) {
  require(state.position <= state.samples && state.samples <= kMaxSamples,
          "the state is not valid: its position is ", state.position, " of ", state.samples);
  require(state.shuffle == static_cast<uint64_t>(options_.shuffle) &&
              (state.seed == options_.seed || options_.shuffle == ShuffleKind::kNone),
          "the state has shuffle ", state.shuffle, " with seed ", state.seed,
          ", but the sampler has ", static_cast<int>(options_.shuffle), " with ", options_.seed);
  require(state.sequence != 0 || checksum_ == 0,
          "the sampler wraps a sequence, but the state had none");
  require(state.sequence != 0 || state.samples == samples_, "the state is of ", state.samples,
          " samples, but the sampler has ", samples_);
  set_epoch(state.epoch);
  if (state.sequence != checksum_) sequence_.reset();
  checksum_ = state.sequence;
  if (awaits_sequence()) samples_ = state.samples;
  require(state.position <= samples_, "the state is not valid: its position is past its sequence");
  start_ = state.position;
}

}  // namespace shardwise
