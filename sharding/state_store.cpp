#include "sharding/state_store.hpp"

namespace shardwise {

StateStore::StateStore(const Config& config, const Layout& layout, const Mesh& mesh)
    : layout_(layout), mesh_(mesh), table_(std::make_unique<StateTable>(config, layout)) {
  for (const auto& [name, column] : table_->columns()) columns_[name] = allocate(column);
}

Arena StateStore::allocate(const StateTable::Column& column) const {
  const StateSpec& spec = column.spec;
  MemorySource source = local(mesh_.device(), spec.place == StateSpec::Place::kHost);
  if (spec.peers == StateSpec::Peers::kShardGroup) source = shared(mesh_.shards());
  if (spec.peers == StateSpec::Peers::kReplicas) source = shared(mesh_.replicas());
  return {source, column.shapes};
}

Buffer StateStore::held(std::string_view name, size_t bucket) const {
  const auto column = columns_.find(name);
  return column != columns_.end() ? column->second[bucket] : Buffer{};
}

Buffer StateStore::shard(std::string_view name, size_t bucket) const {
  const Buffer all = held(name, bucket);
  if (all.count <= layout_.shard_length(bucket)) return all;
  return part_of(all, mesh_.shards().rank(), mesh_.shards().size());
}

void StateStore::add(const std::string& name) {
  std::unique_ptr<StateTable> extended;
  Arena shards;
  mesh_.all().all_or_none(cat("sw_engine_add_state(\"", name, "\")"), [&] {
    extended = std::make_unique<StateTable>(*table_);
    extended->add(name);
    shards = allocate(extended->columns()[name]);
    require(shards.bytes() > 0, "no parameter is in an SW_EXTERNAL group, so none would have it");
  });
  columns_[name] = std::move(shards);
  table_ = std::move(extended);
}

}  // namespace shardwise
