// Notices the program's writes to weights that would be lost, or would set the ranks apart.
//
// Each rank keeps running sums of checksums on its device, one for each bucket and kind of fault.
// The checksums have factors that make them cancel over the ranks unless there is such a fault:
//
// - Ranks that hold copies of the same weights add them with factors whose sum is zero.
// - At stage 3 a rank adds a gathered copy when it gives that back, and takes away its own shard
//   once for each rank that has gathered it.
// - Memory that the program can reach but may not write to is *sealed*: it is taken away after the
//   engine has changed it, and added before the engine changes it again.
//
// One all-reduce adds up the ranks' sums. A total that has moved since the host last looked is an
// error, which is therefore reported once.
#pragma once

#include "sharding/lagged_copies.hpp"

namespace shardwise {

class WriteMonitor {
 public:
  explicit WriteMonitor(EngineContext& context);

  // Every rank must add the same weights the same number of times before a `compare`.
  // Adds the weights that this rank holds of a bucket, or of one parameter.
  void add_bucket(size_t bucket, Stream stream);
  void add_param(size_t param, Stream stream);
  // Stage 3: adds a bucket's whole weights, which were gathered to `whole`.
  void add_gathered(size_t bucket, const void* whole, Stream stream);

  // The program has the address of a shard, so from now on `seal` covers the shards too.
  void guard_shards();
  bool guards_shards() const { return guards_shards_; }
  // Seals all that is not sealed.
  void seal(Stream stream);
  void unseal(size_t bucket, Stream stream);

  // Adds up the ranks' sums. Collective. Ranks must have the same `label`, as for any collective.
  void compare(const std::string& label, Stream stream);
  // After a step's `compare`: the error for a fault in this step if the work on the stream is done
  // already, and otherwise for one in an earlier step.
  std::optional<Error> find_due(Stream stream);
  // The error for a fault up to the last `compare`. The engine's work must be done.
  std::optional<Error> find_now();

 private:
  enum Fault : uint8_t { kCopiesDiffer, kGatheredChanged, kSealBroken, kFaults };
  struct Guarded {
    ConstBuffer buffer;
    bool is_sealed = false;
  };

  // `part` starts `offset` bytes into the buffer that is checked.
  void add(uint64_t* sum, ConstBuffer part, size_t offset, uint64_t factor, Stream stream);
  uint64_t* sum_of(Fault fault, size_t bucket) const {
    return own_.data<uint64_t>() + fault * ctx_.bucket_count() + bucket;
  }
  void guard(const char* name);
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
  // Each bucket's sum for its seals, which is balanced, and so copied to own_, only when unsealed.
  Memory seals_;
  // The sums of all ranks, and what the host has last seen of them.
  Memory totals_;
  std::vector<uint64_t> seen_;
  LaggedCopies<uint64_t> lagged_;
  // Whether a graph's replays move the totals on, of which lagged_ then has no copies.
  bool is_in_graph_ = false;
  // For each bucket.
  std::vector<std::vector<Guarded>> guarded_;
  bool guards_shards_ = false;
};

}  // namespace shardwise
