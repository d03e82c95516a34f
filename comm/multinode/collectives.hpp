// The collectives of a communicator that spans machines.
//
// Data crosses the wire once for each machine, not once for each rank: a machine reduces its ranks'
// values before they leave, and shares what it receives through shared memory. Terms:
//
//   round     A step that moves at most `round_bytes` for each rank. A large call takes several.
//   part      The data of a round that is for one rank, or from one rank.
//   delegate  On each machine, the one rank that reduces for a given rank and receives from it. The
//             ranks of a machine share this work evenly, however the job is spread.
//   staging   A rank's buffer in shared memory, through which parts pass within a machine.
//
// There are three kinds of round, and every collective is made of them:
//
//   reduce_round  Each rank gets the reduction of all ranks' parts for it. Reduce-scatter is this.
//   gather_round  All ranks get each rank's part. All-gather and broadcast are this, and all-reduce
//                 is a reduce_round and then this.
//   direct_round  Each part goes straight to its rank, for gather, scatter and all-to-all. Reduce
//                 is a reduce_round and then this.
#pragma once

#include "comm/multinode/control_plane.hpp"

namespace shardwise::multinode {

class Collectives {
 public:
  // Collective. A round moves `round_bytes` for each rank at most.
  Collectives(ControlPlane& control, Kernels& kernels, int rank, size_t round_bytes);

  // Runs a collective. A reduce-scatter's result has the type `result`, which is the call's or
  // fp32.
  void run(const Collective& call, Dtype result);

 private:
  // Gives the part that is for a rank, or from it. All ranks must agree on each part's count.
  using Parts = std::function<Buffer(int rank)>;

  void compare_calls(const Collective& call);
  void reduce_scatter(const Collective& call, Dtype result);
  void reduce_whole(const Collective& call);
  void copy_only(const Collective& call);

  void reduce_round(const Parts& parts, Op op, Buffer result);
  void gather_round(ConstBuffer own, const Parts& parts);
  void direct_round(const Parts& outgoing, const Parts& incoming);
  void combine(std::vector<void*>& sources, Dtype from, Op op, Buffer result);

  size_t round_count(Dtype dtype) const;
  void lay_out(const Parts& parts, Dtype dtype);
  std::byte* staging(int rank) const;
  void finish();

  ControlPlane& control_;
  shm::Group& group_;
  MessageQueue& queue_;
  Kernels& kernels_;
  const Machines& machines_;
  Machines one_rank_each_;
  int rank_;
  int size_;
  size_t round_bytes_;
  // Has two halves that rounds use in turn, since a local peer can be one round ahead at most.
  std::byte* staging_ = nullptr;
  size_t staged_rounds_ = 0;
  // The offset of each rank's part, in the staging buffers and in the outbox and inbox alike.
  std::vector<size_t> offsets_;
  std::vector<void*> sources_;
  Memory scratch_;
};

// Runs an exchange. Its send and its receive make progress apart from each other.
void send_and_receive(ControlPlane& control, const Exchange& exchange, int rank,
                      size_t round_bytes);

}  // namespace shardwise::multinode
