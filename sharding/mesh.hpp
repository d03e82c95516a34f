// An engine's own communicators, and its own stream.
//
// All ranks share the work of a reduction, a slice each. The ranks that hold the same shard are its
// replicas, and pass their slices of it to one another. A shard group has one replica of each
// shard.
#pragma once

#include "comm/communicator.hpp"

namespace shardwise {

class Mesh {
 public:
  // Collective. Shard groups are runs of `shard_count` ranks.
  Mesh(Communicator& world, int shard_count)
      : rank_(world.rank()),
        shard_count_(shard_count),
        replica_count_(world.size() / shard_count),
        all_(split(world, 0, slice_of(rank_))),
        shards_(replica_count_ == 1 ? all_ : split(world, replica_of(rank_), shard_of(rank_))),
        replicas_(shard_count == 1 ? all_ : split(world, shard_of(rank_), replica_of(rank_))),
        handoff_(device().make_event()),
        stream_(device().make_stream()) {}

  // Ranks here are those of the caller's communicator.
  int rank() const { return rank_; }
  int shard_of(int rank) const { return rank % shard_count_; }
  int replica_of(int rank) const { return rank / shard_count_; }
  int slice_of(int rank) const { return shard_of(rank) * replica_count_ + replica_of(rank); }
  int rank_of(int slice) const {
    return slice % replica_count_ * shard_count_ + slice / replica_count_;
  }

  // All ranks. A rank's number here is its slice. The caller's rank 0 is rank 0.
  Communicator& all() const { return *all_; }
  // This rank's shard group. A rank's number here is its shard.
  Communicator& shards() const { return *shards_; }
  // The ranks with this rank's shard. A rank's number here is its slice of that shard.
  Communicator& replicas() const { return *replicas_; }

  Kernels& kernels() const { return all_->kernels(); }
  Device& device() const { return all_->device(); }

  // Gathers and reductions run here, in one order on all ranks. It follows all the engine's other
  // work too, so it is the one to wait for.
  Stream stream() const { return {stream_.get()}; }
  // The first makes the engine's stream wait for the work now on the caller's, and the second the
  // caller's for the work now on the engine's.
  void wait_for_caller(Stream caller) const { handoff_->relay(caller, stream()); }
  void hold_caller(Stream caller) const { handoff_->relay(stream(), caller); }

  // How many calls the process has made on other communicators.
  uint64_t outside_calls() const { return Communicator::all_calls() - total(&Communicator::calls); }
  size_t bytes_for_machines() const { return total(&Communicator::bytes_for_machines); }

  void check() const {
    for (Communicator* comm : {&all(), &shards(), &replicas()}) comm->check();
  }

  // These block, and throw when any of the communicators fails.
  void wait(Event& event) const { Communicator::wait(event, {&all(), &shards(), &replicas()}); }
  void synchronize(Stream stream) const {
    if (device().capture_of(stream) != 0) {
      fail(Status::kOrder, "this call waits for the GPU, so it cannot be captured in a graph");
    }
    handoff_->record(stream);
    wait(*handoff_);
  }

 private:
  static std::shared_ptr<Communicator> split(Communicator& world, int color, int key) {
    return world.split(color, key, Workload::kEngine);
  }

  template <class Count>
  Count total(Count (Communicator::*count)() const) const {
    return (all().*count)() + (shards_ != all_ ? (shards().*count)() : 0) +
           (replicas_ != all_ ? (replicas().*count)() : 0);
  }

  int rank_;
  int shard_count_;
  int replica_count_;
  std::shared_ptr<Communicator> all_;
  std::shared_ptr<Communicator> shards_;
  std::shared_ptr<Communicator> replicas_;
  std::unique_ptr<Event> handoff_;
  Owner stream_;
};

}  // namespace shardwise
