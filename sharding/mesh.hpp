// An engine's own communicators.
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
  Mesh(Communicator& world, int shard_count) {
    const int replica_count = world.size() / shard_count;
    const int shard = world.rank() % shard_count;
    const int replica = world.rank() / shard_count;
    all_ = world.split(0, shard * replica_count + replica);
    shards_ = replica_count == 1 ? all_ : world.split(replica, shard);
    replicas_ = shard_count == 1 ? all_ : world.split(shard, replica);
  }

  // A rank's number here is its slice. The world's rank 0 is rank 0.
  Communicator& all() const { return *all_; }
  // A rank's number here is its shard.
  Communicator& shards() const { return *shards_; }
  // A rank's number here is its slice of its shard.
  Communicator& replicas() const { return *replicas_; }

  Kernels& kernels() const { return all_->kernels(); }
  Device& device() const { return all_->device(); }

  void check() const {
    for (Communicator* comm : {&all(), &shards(), &replicas()}) comm->check();
  }

  // Waits for an event that follows the work of all three, or throws when any of them fails.
  void wait(Event& event) const { Communicator::wait(event, {&all(), &shards(), &replicas()}); }

 private:
  std::shared_ptr<Communicator> all_;
  std::shared_ptr<Communicator> shards_;
  std::shared_ptr<Communicator> replicas_;
};

}  // namespace shardwise
