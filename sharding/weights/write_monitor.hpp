// Notices the program's writes to weights that would be lost, or would set the ranks apart.
//
// Each rank keeps running sums of checksums on its device, one for each bucket and kind of fault.
// The checksums have factors that make them cancel over the ranks unless there is such a fault:
//
// - Ranks that hold copies of the same weights add them with factors whose sum is zero.
// - At stage 3 a rank adds a gathered copy when it gives that back, and takes away the checksum
//   that the owners have given for their shards. With CommonWeights it takes that checksum itself,
//   and reads nothing at all if the system shows that no page has been written to.
// - Memory that the program can reach but may not write to is *sealed*: it is taken away after the
//   engine has changed it, and added before the engine changes it again.
//
// One all-reduce adds up the ranks' sums. A total that has moved since the host last looked is an
// error, which is therefore reported once. An inference engine has no steps for that all-reduce, so
// there each rank looks at the sums of its own passes.
#pragma once

#include "sharding/lagged_copies.hpp"

namespace shardwise {

using BucketFilter = std::function<bool(size_t bucket)>;

class WriteMonitor {
 public:
  explicit WriteMonitor(EngineContext& context);

  // Every rank must add the same weights the same number of times before a `compare`.
  // Adds the weights that this rank holds of a bucket, or of one parameter.
  void add_bucket(size_t bucket, Stream stream);
  void add_param(size_t param, Stream stream);

  // Stage 3: the shard group adds up the checksums of the buckets that have changed. Collective.
  // Work after it on `stream` follows every owner's change.
  void announce(const BucketFilter& has_changed, Stream stream);
  // Stage 3: adds a bucket's whole weights, which were gathered to `whole`, in a scope or a pass.
  void add_gathered(size_t bucket, const void* whole, bool is_in_pass, Stream stream);

  // The program has the address of a shard, so from now on `seal` covers the shards too.
  void guard_shards();
  bool guards_shards() const { return guards_shards_; }
  // Seals all that is not sealed.
  void seal(Stream stream);
  void unseal(size_t bucket, Stream stream);
  // The same for the reduced gradients, which the engine changes at other times.
  void guard_grads();
  bool guards_grads() const { return guards_grads_; }
  void seal_grads(Stream stream);
  void unseal_grads(Stream stream);

  // Adds up the ranks' sums. Collective. Ranks must have the same `label`, as for any collective.
  // Work after it on `stream` follows every rank's work before it.
  void compare(const std::string& label, Stream stream);
  // After a step's `compare`: the error for a fault in this step if the work on the stream is done
  // already, and otherwise for one in an earlier step.
  std::optional<Error> find_due(Stream stream);
  // The same after a release in an inference engine, for this rank's own passes.
  std::optional<Error> find_own_due(Stream stream);
  // The error for a fault up to the last `compare`. The engine's work must be done.
  std::optional<Error> find_now();

 private:
  enum Fault : uint8_t { kCopiesDiffer, kSealBroken, kGradsChanged, kGatheredChanged, kFaults };
  struct Guarded {
    ConstBuffer buffer;
    bool is_sealed = false;
  };
  // Memory that is sealed and unsealed together.
  struct Seals {
    Fault fault;
    // For each bucket: its buffers, and the sum of their seals. That is balanced, and so copied to
    // own_, only when they are unsealed.
    std::vector<std::vector<Guarded>> guarded;
    Memory balances;
  };
  // Sums on the device, and what the host has last seen of them.
  struct Watched {
    Watched(EngineContext& context, size_t count)
        : sums(context.device().allocate(count * sizeof(uint64_t))),
          seen(count),
          lagged(context, {sums.data<uint64_t>(), count}) {}

    Memory sums;
    std::vector<uint64_t> seen;
    LaggedCopies<uint64_t> lagged;
  };

  // `part` starts `offset` bytes into the buffer that is checked.
  void add(uint64_t* sum, ConstBuffer part, size_t offset, uint64_t factor, Stream stream);
  void add_decoded_shard(size_t bucket, Stream stream);
  uint64_t* sum_of(Fault fault, size_t bucket) const {
    return own_.data<uint64_t>() + fault * ctx_.bucket_count() + bucket;
  }
  Memory allocate_sums(size_t for_each_bucket) const;
  Seals make_seals(Fault fault) const;
  void guard(Seals& seals, const char* name) const;
  void seal(Seals& seals, Stream stream);
  void unseal(Seals& seals, size_t bucket, Stream stream);
  std::optional<Error> find_due(Watched& watched, Stream stream);
  // Returns the first sum that has moved since the last call.
  std::optional<size_t> look_at(Watched& watched, bool reads_device);
  // Whether there is nothing to check, which is so on all ranks or on none.
  bool is_idle() const {
    return ctx_.config.trusts_writes && ctx_.config.keeps_weights() && holders_.size() == 1;
  }
  std::string describe(Fault fault, size_t bucket) const;

  EngineContext& ctx_;
  // The ranks that hold the same weights as this one, and its factor among them.
  const Communicator& holders_;
  uint64_t copy_factor_;
  // This rank's sum for each fault and bucket.
  Memory own_;
  // The sums of all ranks.
  Watched totals_;
  // Whether a graph's replays move the totals on, of which there are then no lagged copies.
  bool is_in_graph_ = false;
  // At stage 3, for each bucket: the checksum of this rank's shard, and that of all shards. If
  // passes gather in 8 bits, a second row has those of what they get, which is decoded here for
  // that.
  Memory of_shards_;
  Memory of_wholes_;
  Memory decoded_;
  // In an inference engine: each bucket's sum for this rank's passes, and their count of releases.
  std::optional<Watched> of_passes_;
  size_t releases_ = 0;
  Seals of_weights_;
  Seals of_grads_;
  bool guards_shards_ = false;
  bool guards_grads_ = false;
};

}  // namespace shardwise
