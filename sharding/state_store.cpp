#include "sharding/state_store.hpp"

namespace shardwise {
namespace {

// On machines of unequal size that is so for the replicas of only some shards. Collective.
bool do_any_replicas_map(const Mesh& mesh) {
  const uint8_t own = mesh.replicas().maps_peers() ? 1 : 0;
  if (mesh.replicas().size() == 1 || mesh.shards().size() == 1) return own == 1;
  return std::ranges::max(mesh.all().share(own, "sw_engine_create")) == 1;
}

}  // namespace

StateStore::StateStore(const Config& config, const Layout& layout, const Mesh& mesh,
                       reads::PeerMemory& peers)
    : layout_(layout),
      mesh_(mesh),
      peers_(peers),
      do_replicas_map_(do_any_replicas_map(mesh)),
      table_(std::make_unique<StateTable>(config, layout)) {
  if (CommonWeights::are_possible(config, mesh.shards())) common_.emplace(config, layout, peers);
  for (const auto& [name, column] : table_->columns()) {
    columns_[name] = common_ && name == tensor::kWeights ? common_->shards() : allocate(column);
  }
}

Arena StateStore::allocate(const StateTable::Column& column) const {
  const bool pinned = column.spec.place == StateSpec::Place::kHost;
  const StateSpec::Peers reach = column.spec.peers;
  if (reach == StateSpec::Peers::kNone) return {local(mesh_.device(), pinned), column.shapes};
  Communicator& replicas = mesh_.replicas();
  const bool is_the_replicas = reach == StateSpec::Peers::kReplicas && do_replicas_map_;
  return {[&](size_t bytes) {
            return is_the_replicas ? peers_.expose(replicas.allocate(bytes))
                                   : peers_.allocate(bytes, pinned);
          },
          column.shapes};
}

bool StateStore::can_read_weights_alone() const {
  const auto weights = columns_.find(tensor::kWeights);
  if (mesh_.device().has_host_memory() || weights == columns_.end()) return true;
  return weights->second.bytes() == 0 || peers_.map_all(weights->second[0].data);
}

Buffer StateStore::held(std::string_view name, size_t bucket) const {
  const auto column = columns_.find(name);
  return column != columns_.end() ? column->second[bucket] : Buffer{};
}

Buffer StateStore::allocation(std::string_view name) const {
  const auto column = columns_.find(name);
  return column != columns_.end() ? column->second.all() : Buffer{};
}

Buffer StateStore::shard(std::string_view name, size_t bucket) const {
  const Buffer all = held(name, bucket);
  if (name != tensor::kWeights || all.count <= layout_.shard_length(bucket)) return all;
  return part_of(all, mesh_.shards().rank(), mesh_.shards().size());
}

void StateStore::add(const std::string& name) {
  const std::string label = cat("sw_engine_add_state(\"", name, "\")");
  std::unique_ptr<StateTable> extended;
  mesh_.all().all_or_none(label, [&] {
    extended = std::make_unique<StateTable>(*table_);
    extended->add(name);
    require(Arena::bytes_for(extended->columns()[name].shapes) > 0,
            "no parameter is in an SW_EXTERNAL group, so none would have it");
  });
  Arena shards;
  mesh_.all().all_or_none(label, [&] { shards = allocate(extended->columns()[name]); });
  columns_[name] = std::move(shards);
  table_ = std::move(extended);
}

}  // namespace shardwise
