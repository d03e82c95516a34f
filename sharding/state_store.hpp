// This rank's memory for the tensors in the state table. Its shard group can read all of it.
#pragma once

#include "sharding/common_weights.hpp"
#include "sharding/mesh.hpp"
#include "sharding/state_table.hpp"

namespace shardwise {

class StateStore {
 public:
  // Allocates every column of the table, zeroed. Collective and blocking.
  StateStore(const Config& config, const Layout& layout, const Mesh& mesh,
             reads::PeerMemory& peers);

  const StateTable& table() const { return *table_; }
  // All that this rank holds of a tensor in a bucket. It is empty if the bucket has no such buffer,
  // and is the bytes of the records if the tensor has a codec.
  Buffer held(std::string_view name, size_t bucket) const;
  // This rank's shard of that, which is all of it unless it is weights that are kept whole.
  Buffer shard(std::string_view name, size_t bucket) const;
  // The bytes that hold all of this rank's buffers of a tensor other than the weights.
  Buffer allocation(std::string_view name) const;

  // Null unless the shard group has its weights in common.
  const CommonWeights* common_weights() const { return common_ ? &*common_ : nullptr; }
  // Whether a stream can gather the weights without the other ranks. Collective and blocking.
  bool can_read_weights_alone() const;

  // As sw_engine_add_state. If any rank fails, all throw and nothing changes.
  void add(const std::string& name);

 private:
  Arena allocate(const StateTable::Column& column) const;

  const Layout& layout_;
  const Mesh& mesh_;
  reads::PeerMemory& peers_;
  // Whether any shard's replicas write to each other's memory. All ranks then allocate as they do.
  bool do_replicas_map_;
  std::unique_ptr<StateTable> table_;
  std::optional<CommonWeights> common_;
  std::map<std::string, Arena, std::less<>> columns_;
};

}  // namespace shardwise
