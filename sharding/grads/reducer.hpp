// Collects this rank's gradients, and sums them over the ranks, a unit at a time. The Schedule says
// when a unit is reduced.
#pragma once

#include "sharding/grads/buffers.hpp"
#include "sharding/grads/interleaving.hpp"
#include "sharding/grads/local_sums.hpp"
#include "sharding/grads/shards.hpp"
#include "sharding/grads/tracker.hpp"

namespace shardwise {

// As sw_gradient.
struct Gradient {
  size_t param;
  const void* data;
  Dtype dtype;
  bool is_ready;
};

class Reducer {
 public:
  // Collective.
  explicit Reducer(EngineContext& context) : ctx_(context) {}

  // With sync off, gradients stay on this rank and add up there.
  void set_sync(bool sync) { sync_ = sync; }
  bool syncs() const { return sync_; }

  // The caller is in a backward pass.
  void note_pass() { pages_.note_pass(); }

  // Where the caller writes a gradient.
  struct Destination {
    Buffer buffer;
    // Whether it holds an earlier contribution. If not, its contents are undefined.
    bool add;
  };
  Destination destination(size_t param, Stream stream);
  // For a gradient that is to be thrown away.
  Destination discarded(size_t param) { return {buffers_.scratch(param), false}; }

  // Copies gradients in, unless it `discards` them, and notes which are ready. It calls `on_ready`
  // after each unit that they complete and at the end, once the engine's stream waits for them.
  void add(std::span<const Gradient> gradients, bool discards, Stream stream,
           const std::function<void()>& on_ready);
  // The caller has released a unit, which may get more gradients when it is acquired again.
  void close_unit(size_t unit);
  // Whether a unit has gradients that are not yet reduced.
  bool has_gradients(size_t unit) const {
    return buffers_.in_use(unit) != nullptr || local_sums_.has(unit);
  }
  // If they have 16 bits, moves a unit's gradients so far to fp32 sums, on the engine's stream.
  void sum_locally(size_t unit);
  // Sums a unit's gradients over the ranks, on the engine's stream. Collective. `noun` is what the
  // caller calls a unit, for errors.
  void reduce(size_t unit, const char* noun);
  void end_pass();
  // The next pass starts a new sum, without any gradients that were not reduced.
  void end_step();
  // Frees the memory that early gradients took, unless that could deadlock.
  void trim();

  // Between passes: the buffers whose sum is a parameter's gradient that is not yet reduced.
  std::vector<Buffer> local_parts(size_t param) const;
  // Forgets that gradient.
  void drop(size_t param, Stream stream);
  // As `used` of sw_engine_edit_grads.
  void set_used(const uint8_t* used);

  GradBuffers& buffers() { return buffers_; }
  const GradShards& shards() const { return shards_; }
  GradShards& shards() { return shards_; }
  const GradTracker& tracker() const { return tracker_; }
  size_t whole_gradient_bytes() const { return buffers_.bytes() + local_sums_.bytes(); }
  // The bytes that the activations can have between the steps.
  size_t idle_bytes() const { return buffers_.idle_bytes() + shards_.idle_bytes(); }
  // Lends them in a new engine, whose stream the caller's has waited for.
  void lend_new_memory();

 private:
  GradBuffers::Wait slot_wait();
  Destination destination_in(std::byte* unit, size_t param, Stream stream);
  // Gives zeros to the parameters in a bucket that have had no gradient.
  void zero_padding(size_t bucket, Buffer whole);
  void zero_absent(size_t unit, size_t bucket, Buffer whole);

  EngineContext& ctx_;
  IdlePages pages_{ctx_};
  GradShards shards_{ctx_, pages_};
  GradBuffers buffers_{ctx_, pages_};
  LocalSums local_sums_{ctx_};
  GradTracker tracker_{ctx_.config, ctx_.layout};
  InterleavingDetector interleaving_;
  bool sync_ = true;
  const Memory zeros_ = ctx_.device().allocate(kBlockSize * sizeof(float));
};

}  // namespace shardwise
