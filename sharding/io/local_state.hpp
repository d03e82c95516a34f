// All that one rank keeps from step to step, as one block of host memory:
//
//     lines of text, each ended by a NUL, then an empty one
//     what all ranks have alike: the moment, the groups, the scaler and the step counts; then the
//     fingerprint of that
//     the shards that the lines name, in their order
#pragma once

#include "sharding/io/tensor_io.hpp"

namespace shardwise {

// Made for one export or import, while the engine is idle.
class LocalState {
 public:
  explicit LocalState(const EngineState& engine);

  size_t bytes() const;
  // `moment` differs between any two states of one engine.
  void write(std::byte* to, uint64_t moment) const;

  // Throws on every rank unless all can read theirs. Collective and blocking.
  void check(std::span<const std::byte> from) const;
  void read(const std::byte* from) const;

 private:
  size_t groups_start() const { return text_.size() + sizeof(uint64_t); }
  size_t common_bytes() const;
  uint64_t fingerprint_of(const std::byte* state) const;
  std::vector<Optimizer> groups_in(const std::byte* state) const;
  // Calls visit(device memory, its offset in the block).
  void for_each_part(const std::function<void(Buffer, size_t)>& visit) const;

  const EngineContext& ctx_;
  OptimizerState& state_;
  Buffer scaler_;
  std::string text_;
  std::vector<Buffer> shards_;
};

}  // namespace shardwise
