// The vector loops behind the host's kernels. Each works on one range, on the calling thread, with
// the best instruction set of this CPU.
#pragma once

#include "core/host/cores.hpp"
#include "kernels/kernels.hpp"

namespace shardwise::host {

// Where a loop's output goes. Past the cache, a line is written without being read first.
enum class Output : uint8_t { kToCache, kPastCache };

// Chooses for an output of `bytes` in all. One that will not stay in the cache should not pass
// through it.
inline Output output_for(size_t bytes) {
  return bytes >= cache_bytes() ? Output::kPastCache : Output::kToCache;
}

// The same range of several flat buffers.
struct Ranges {
  std::span<const void* const> bases = {};
  size_t offset = 0;
  Dtype dtype = Dtype::kF32;

  std::byte* at(size_t buffer, size_t index) const {
    return element(bases[buffer], offset + index, dtype);
  }
};

// One thread's part of a Reduction, or of a conversion.
struct SumRange {
  Ranges sources;
  Buffer into;
  ScaleAdd scale_add;
  Output output;
  Ranges copies = {};
  // The norm to compute on the way, which cannot be kOther.
  NormKind measure = NormKind::kNone;
  // As Reduction::carry, for this range.
  void* carry = nullptr;

  // Whether this only converts one buffer. If not, `into` is fp32 or bf16.
  bool is_plain() const {
    return sources.bases.size() == 1 && copies.bases.empty() && measure == NormKind::kNone &&
           carry == nullptr;
  }
};

// One thread's part of an Update.
struct UpdateRange {
  Buffer params;
  ConstBuffer grads;
  Buffer moment1;
  Buffer moment2;
  Coefficients coefficients;
  Ranges copies;
  Output output;
  ConstBuffer published = {};
};

// A collective's reduction: `sources` combined in order, for any type, into each of `results`. A
// result may be one of the sources.
struct Combination {
  std::span<const void* const> sources;
  std::span<void* const> results;
  size_t count = 0;
  Dtype dtype = Dtype::kF32;
  Op op = Op::kSum;
  // What an average divides by.
  int ranks = 1;
  // What the result of floats is multiplied by.
  double scale = 1;
};

void copy(void* to, const void* from, size_t bytes, Output output);
// Runs a sum, and returns the norm that `range` asks for.
double sum(const SumRange& range);
// Runs elements `first` to `first + count` of a combination.
void combine(const Combination& combination, size_t first, size_t count, Output output);
double norm(ConstBuffer values, double p);
void clip(Buffer values, float multiplier, float limit);
void update(const UpdateRange& range);
// Steps a range whose gradients and state are in `state`. `block` is the number of its first block.
void update(const UpdateRange& range, const EncodedState& state, size_t block);
void reconcile(ConstBuffer weights, Buffer master);
void take_writes(const WrittenWeights& written);
// As Kernels::encode and Kernels::decode. Without a base, `encode` also works in place.
void encode(ConstBuffer from, const EncodedBuffer& to, Output output = Output::kToCache);
void decode(const EncodedBuffer& from, Buffer to, Output output = Output::kToCache);
// Returns the sum of the terms of words `first` to `first + count`.
uint64_t checksum(const Checksum& checksum, size_t first, size_t count);

// The name of the instruction set in use.
const char* instruction_set();

}  // namespace shardwise::host
