// The arithmetic of a reduction across machines, which has two levels. The values of each machine's
// ranks are combined in rank order into a *partial* result. The partials are then combined in the
// order of the machines. Partial sums of 16-bit values are fp32, so the result is rounded once.
//
// Partial sums may also cross in a codec. Each is then encoded once, and the root keeps it as an
// *addend*, which the kernel that reads the result decodes.
#pragma once

#include "comm/two_levels.hpp"
#include "kernels/host/host_kernels.hpp"

namespace shardwise::multinode {

class Reduction {
 public:
  // `apart` has the same ranks as `levels`, each on a machine of its own.
  Reduction(Kernels& kernels, const TwoLevels& levels, const TwoLevels& apart,
            const Signature& call, const EncodedRows& addends)
      : kernels_(kernels),
        levels_(has_partials(call.dtype, call.op) ? levels : apart),
        dtype_(call.dtype),
        op_(call.op),
        scale_(call.scale),
        addends_(addends) {}

  const TwoLevels& levels() const { return levels_; }
  // The groups of ranks that have a partial each.
  const Machines& machines() const { return levels_.machines(); }
  Dtype partial_dtype() const {
    const bool adds = op_ == Op::kSum || op_ == Op::kAvg;
    const bool has_sums = adds && (machines().count() < machines().ranks() || is_encoded());
    return has_sums && is_narrow_float(dtype_) ? Dtype::kF32 : dtype_;
  }
  // Whether a machine of so many ranks has just one, whose values are its partial as they are.
  bool is_own_partial(size_t ranks) const { return ranks == 1 && partial_dtype() == dtype_; }

  // Combines `count` values of each of a machine's ranks into `partial`.
  void combine_ranks(const std::vector<void*>& values, size_t count, void* partial) const {
    combine(values, dtype_, op_ == Op::kAvg ? Op::kSum : op_, 1, {partial, count, partial_dtype()});
  }
  // Combines all machines' partials. It overwrites the first if the result has a narrower type.
  void combine_partials(const std::vector<void*>& partials, Buffer result) const {
    combine(partials, partial_dtype(), op_, scale_, result);
  }

  bool is_encoded() const { return addends_.rows > 0; }
  // A partial of `count` values as it crosses between machines.
  EncodedBuffer message(void* data, size_t count) const {
    return {data, count, {partial_dtype(), addends_.codec}};
  }
  // Keeps the encoded partials of all machines but this one, which has that number.
  void keep_addends(const std::vector<void*>& partials, int own_number, size_t count) const {
    size_t row = 0;
    for (int number = 0; number < std::ssize(partials); ++number) {
      if (number == own_number) continue;
      const Buffer records = addends_.row(row++, count).stored();
      copy_bytes(records.data, partials[number], records.bytes());
    }
  }

 private:
  // Whether a machine's partial result can be stored without loss, and the kernels can convert it.
  static bool has_partials(Dtype dtype, Op op) {
    if (!is_float(dtype)) return op != Op::kAvg;
    return !is_narrow_float(dtype) || (is_trainable(dtype) && op != Op::kProd);
  }

  // Reduces `sources`, of type `from`, in order into `result`. Into a wider type it can only sum.
  void combine(const std::vector<void*>& sources, Dtype from, Op op, double scale,
               Buffer result) const {
    if (size_of(from) < size_of(result.dtype)) {
      for (void* source : sources) {
        kernels_.convert({source, result.count, from}, result, {1, source != sources[0]}, {});
      }
      return;
    }
    void* total = from == result.dtype ? result.data : sources[0];
    host::combine(*static_cast<HostDevice&>(kernels_.device()).pool(),
                  {sources, {&total, 1}, result.count, from, op, machines().ranks(), scale});
    if (from != result.dtype) kernels_.convert({total, result.count, from}, result, {}, {});
  }

  Kernels& kernels_;
  const TwoLevels& levels_;
  Dtype dtype_;
  Op op_;
  double scale_;
  EncodedRows addends_;
};

}  // namespace shardwise::multinode
