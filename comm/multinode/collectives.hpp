// The collectives of a communicator that spans machines.
//
// A small call is done by the Agreement alone, which gives every rank all inputs. A large one is
// cut into chunks, and each chunk takes one or two Rounds:
//
//   reduce-scatter                 reduce-scatter
//   all-reduce                     reduce-scatter, then all-gather
//   reduce                         reduce-scatter, then direct
//   all-gather, broadcast          all-gather
//   gather, scatter, all-to-all    direct
#pragma once

#include "comm/multinode/rounds.hpp"

namespace shardwise::multinode {

class Collectives {
 public:
  // The bytes that the control plane's outbox must have, and its inbox.
  static size_t box_bytes(const Machines& machines, size_t part_bytes) {
    return Agreement::box_bytes(machines.count()) + Rounds::box_bytes(machines.ranks(), part_bytes);
  }

  // Collective. In a round a rank sends `part_bytes` to each peer at most.
  Collectives(ControlPlane& control, Kernels& kernels, int rank, size_t part_bytes);

  // Runs a collective. A reduce-scatter's result has the type `result`, which is the call's or
  // fp32. A sum into fp32 may have `addends`. The result is then only this machine's partial, and
  // the other machines' arrive there, in that codec.
  void run(const Collective& call, Dtype result, const EncodedRows& addends = {});

  // The memory that this holds besides the outbox and the inbox.
  size_t bytes() const { return rounds_.staging_bytes() + share_.bytes(); }

 private:
  void copy_carried(const Collective& call);
  void reduce_carried(const Collective& call, Dtype result);
  void reduce_scatter(const Collective& call, Dtype result, const EncodedRows& addends);
  void reduce_whole(const Collective& call);
  void copy_only(const Collective& call);

  Reduction reduction_of(const Collective& call, const EncodedRows& addends = {}) const;
  const std::byte* carried_input(const Collective& call, int peer) const;
  size_t reduced_part_count(const Reduction& reduction) const;

  Kernels& kernels_;
  TwoLevels levels_;
  // For reductions that have no partial results.
  Machines one_rank_each_;
  TwoLevels levels_apart_;
  int rank_;
  int size_;
  size_t part_bytes_;
  Agreement agreement_;
  Rounds rounds_;
  // In a reduce, the share of a chunk that a rank other than the root has reduced.
  Memory share_;
  // The machines' partial results in a small call, and the arguments that make them.
  std::vector<std::byte> partial_memory_;
  std::vector<void*> partials_;
  std::vector<void*> sources_;
};

}  // namespace shardwise::multinode
