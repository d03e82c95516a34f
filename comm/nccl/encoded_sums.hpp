// A reduce-scatter over NCCL whose level across the machines is encoded.
//
// NCCL sums inside each machine. It cannot sum records, so each delegate then sends its encoded sum
// straight to the slice's owner, whose reduction decodes and adds it. The machines may have any
// numbers of ranks.
#pragma once

#include "comm/nccl/levels.hpp"

namespace shardwise::nccl {

class EncodedSums {
 public:
  // Collective. It uses `inside` if there is that level already, and `staging` during its calls.
  EncodedSums(const Membership& membership, const HostLink& host, Kernels& kernels,
              LevelComm* inside, Buffer staging);

  // Allocates the addends for slices of up to `count` elements.
  void reserve(size_t count);
  // Leaves this machine's sum of this rank's slice of fp32 `whole` in that slice, and overwrites
  // the others. The other machines' sums go to the addends, from value `start` on.
  void reduce_scatter(Buffer whole, size_t start, Stream stream);
  const EncodedRows& addends() const { return addends_; }

  // The NCCL communicator across, and the one inside if this has made it.
  NonBlockingComm& across() { return across_; }
  NonBlockingComm* own_inside() { return own_inside_ ? &own_inside_->comm() : nullptr; }
  // The memory of their connections, and of the addends.
  size_t bytes() const;

 private:
  // The ranks that this one sends to or receives from.
  std::vector<int> peers() const;

  int rank_;
  Encoding encoding_;
  Kernels& kernels_;
  Buffer staging_;
  Machines machines_;
  TwoLevels levels_;
  NonBlockingComm across_;
  std::optional<LevelComm> own_inside_;
  LevelComm* inside_;
  Memory addend_memory_;
  EncodedRows addends_;
};

}  // namespace shardwise::nccl
