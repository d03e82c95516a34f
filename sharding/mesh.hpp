// An engine's own communicators, and its own streams.
//
// All ranks share the work of a reduction, a slice each. The ranks that hold the same shard are its
// replicas, and pass their slices of it to one another. A shard group has one replica of each
// shard.
#pragma once

#include "comm/communicator.hpp"

namespace shardwise {

class Mesh {
 public:
  // Collective. Shard groups are runs of `shard_count` ranks. Only stage 3 `gathers`. The
  // reductions of `all` cross between machines in `compress`.
  Mesh(Communicator& world, int shard_count, bool gathers, Codec compress)
      : rank_(world.rank()),
        shard_count_(shard_count),
        replica_count_(world.size() / shard_count),
        all_(world.split(0, slice_of(rank_), Workload::kEngine, compress)),
        shards_(replica_count_ == 1 ? all_ : split(world, replica_of(rank_), shard_of(rank_))),
        replicas_(shard_count == 1 ? all_ : split(world, shard_of(rank_), replica_of(rank_))),
        for_gathers_(gathers && is_between_hosts() ? split(shards(), 0, 0) : nullptr),
        handoff_(device().make_event()),
        stream_(device().make_stream()),
        read_stream_(gathers ? device().make_stream() : nullptr) {}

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
  // The shard group again, for the read stream, if it is on several hosts. Otherwise null.
  Communicator* for_gathers() const { return for_gathers_.get(); }

  Kernels& kernels() const { return all_->kernels(); }
  Device& device() const { return all_->device(); }

  // The engine's stream, on which its collectives run in one order on all ranks.
  Stream stream() const { return {stream_.get()}; }
  // At stage 3, the stream of the gathers that need no other rank, and so must not wait for one.
  Stream read_stream() const { return {read_stream_.get()}; }
  // Calls `use` with each of the two that exists. Together they follow all the engine's work.
  template <class Use>
  void for_each_stream(const Use& use) const {
    use(stream());
    if (read_stream_) use(read_stream());
  }

  // Makes later work on `after` wait for the work that is now on `before`.
  void relay(Stream before, Stream after) const { handoff_->relay(before, after); }
  // The first makes the engine's stream wait for the work now on the caller's, and the second the
  // caller's for all the engine's work so far.
  void wait_for_caller(Stream caller) const { relay(caller, stream()); }
  void hold_caller(Stream caller) const {
    for_each_stream([&](Stream own) { relay(own, caller); });
  }
  // Later work on `on` follows every rank's earlier work on its own. Collective.
  void fence(const std::string& label, Stream on) const { all().run(barrier(label), on); }

  size_t bytes_for_machines() const {
    size_t bytes = all().bytes_for_machines();
    for (const Communicator* other : {shards_.get(), replicas_.get(), for_gathers()}) {
      if (other != nullptr && other != all_.get()) bytes += other->bytes_for_machines();
    }
    return bytes;
  }

  void check() const {
    for (Communicator* comm : {&all(), &shards(), &replicas(), &gatherers()}) comm->check();
  }

  // These block, and throw when any of the communicators fails.
  void wait(Event& event) const {
    Communicator::wait(event, {&all(), &shards(), &replicas(), &gatherers()});
  }
  void synchronize(Stream stream) const {
    if (device().capture_of(stream) != 0) {
      fail(Status::kOrder, "this call waits for the GPU, so it cannot be captured in a graph");
    }
    handoff_->record(stream);
    wait(*handoff_);
  }
  // Waits for all the engine's work, also if some of it has failed.
  void synchronize() const {
    if (read_stream_) relay(read_stream(), stream());
    synchronize(stream());
  }

 private:
  static std::shared_ptr<Communicator> split(Communicator& world, int color, int key) {
    return world.split(color, key, Workload::kEngine);
  }

  bool is_between_hosts() const {
    return device().has_host_memory() && shards().local_size() < shards().size();
  }
  Communicator& gatherers() const { return for_gathers_ ? *for_gathers_ : shards(); }

  int rank_;
  int shard_count_;
  int replica_count_;
  std::shared_ptr<Communicator> all_;
  std::shared_ptr<Communicator> shards_;
  std::shared_ptr<Communicator> replicas_;
  std::shared_ptr<Communicator> for_gathers_;
  std::unique_ptr<Event> handoff_;
  Owner stream_;
  Owner read_stream_;
};

}  // namespace shardwise
