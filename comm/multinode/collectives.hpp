// The collectives between machines. Data crosses the wire once for each machine, not for each rank:
// a machine sums its ranks' values before they leave, and shares what it receives.
#pragma once

#include "comm/multinode/control.hpp"

namespace shardwise::multinode {

class Collectives {
 public:
  // Collective. A round moves `round_bytes` for each rank at most.
  Collectives(Control& control, Kernels& kernels, int rank, size_t round_bytes);

  void run(const Collective& call);
  // A reduce-scatter whose result is fp32, whatever it sums.
  void sum_slices(const Collective& call);

 private:
  // The part of a round that is for a rank, or from it. It has the same count on every rank.
  using Parts = std::function<Buffer(int rank)>;

  void agree(const Collective& call);
  void reduce_scatter(const Collective& call, Dtype result);
  void reduce_whole(const Collective& call);
  void move(const Collective& call);

  void reduce_round(const Parts& parts, Op op, Buffer result);
  void spread_round(ConstBuffer own, const Parts& parts);
  void direct_round(const Parts& outgoing, const Parts& incoming);
  void fold(std::vector<void*>& sources, Dtype from, Op op, Buffer result);

  size_t round_count(Dtype dtype) const;
  void lay_out(const Parts& parts, Dtype dtype);
  std::byte* stage(int rank) const;
  void finish();

  Control& control_;
  shm::Group& group_;
  MessageQueue& queue_;
  Kernels& kernels_;
  const Machines& machines_;
  Machines apart_;
  int rank_;
  int size_;
  size_t round_bytes_;
  // Two rounds' worth of shared memory: a peer can be at most one round ahead of us.
  std::byte* stage_ = nullptr;
  size_t turn_ = 0;
  // Where each rank's part lies, in the stage and in the courier's boxes alike.
  std::vector<size_t> offsets_;
  std::vector<void*> sources_;
  Memory scratch_;
};

// A send and a receive, which make progress apart from each other.
void send_and_receive(Control& control, const Exchange& exchange, int rank, size_t round_bytes);

}  // namespace shardwise::multinode
