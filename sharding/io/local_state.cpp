#include "sharding/io/local_state.hpp"

#include <cstring>

#include "core/hash.hpp"
#include "sharding/agreement.hpp"

namespace shardwise {
namespace {

constexpr const char* kImport = "sw_engine_import";

std::string_view as_text(const std::byte* data, size_t bytes) {
  return {reinterpret_cast<const char*>(data), bytes};
}

}  // namespace

LocalState::LocalState(const EngineState& engine)
    : ctx_(engine.context),
      state_(engine.optimizer),
      scaler_{engine.scaler, sizeof *engine.scaler} {
  const auto line = [&](const auto&... parts) { text_ += cat(parts...) + '\0'; };
  line("local state of Shardwise " SHARDWISE_VERSION);
  line("shard ", ctx_.mesh.shards().rank(), " of ", ctx_.mesh.shards().size());
  line(state_.groups().size(), " groups, ", ctx_.layout.param_count(), " parameters, ",
       ctx_.config.scaler ? "a scaler" : "no scaler");
  for (size_t param = 0; param < ctx_.layout.param_count(); ++param) {
    const Param& each = ctx_.config.params[param];
    if (each.tie) continue;
    for (const std::string& name : engine.tensors.lasting_names(param)) {
      const ShardView shard = engine.tensors.shard(param, name);
      line(shard.values.count, " elements from ", shard.first, " of \"", name, "\" of ",
           each.title(), " of ", each.describe());
      shards_.push_back(shard.values);
    }
  }
  line();
}

size_t LocalState::common_bytes() const {
  return sizeof(uint64_t) + state_.groups().size() * sizeof(Optimizer) + scaler_.bytes() +
         state_.steps().bytes();
}

size_t LocalState::bytes() const {
  size_t total = text_.size() + common_bytes() + sizeof(uint64_t);
  for (const Buffer& shard : shards_) total += shard.bytes();
  return total;
}

void LocalState::for_each_part(const std::function<void(Buffer, size_t)>& visit) const {
  size_t offset = groups_start() + state_.groups().size() * sizeof(Optimizer);
  const auto next = [&](Buffer part) {
    visit(part, offset);
    offset += part.bytes();
  };
  next(scaler_);
  next(state_.steps());
  offset += sizeof(uint64_t);
  for (const Buffer& shard : shards_) next(shard);
}

uint64_t LocalState::fingerprint_of(const std::byte* state) const {
  return fingerprint(as_text(state + text_.size(), common_bytes()));
}

std::vector<Optimizer> LocalState::groups_in(const std::byte* state) const {
  std::vector<Optimizer> groups(state_.groups().size());
  std::memcpy(groups.data(), state + groups_start(), groups.size() * sizeof(Optimizer));
  return groups;
}

void LocalState::write(std::byte* to, uint64_t moment) const {
  std::copy(text_.begin(), text_.end(), reinterpret_cast<char*>(to));
  std::memcpy(to + text_.size(), &moment, sizeof moment);
  std::memcpy(to + groups_start(), state_.groups().data(),
              state_.groups().size() * sizeof(Optimizer));
  for_each_part([&](Buffer part, size_t offset) {
    ctx_.device().copy_now(to + offset, part.data, part.bytes());
  });
  const uint64_t print = fingerprint_of(to);
  std::memcpy(to + text_.size() + common_bytes(), &print, sizeof print);
}

void LocalState::check(std::span<const std::byte> from) const {
  uint64_t print = 0;
  ctx_.mesh.all().all_or_none(kImport, [&] {
    require(from.data() != nullptr, "state is NULL");
    if (const auto lines = first_difference(as_text(from.data(), from.size()), text_)) {
      fail(Status::kArgument, "the state does not fit this engine: it has ", lines->first,
           " where the engine has ", lines->second);
    }
    require(from.size() == bytes(), "the state has ", from.size(), " bytes, but must have ",
            bytes());
    std::memcpy(&print, from.data() + text_.size() + common_bytes(), sizeof print);
    require(print == fingerprint_of(from.data()),
            "the state's settings and step counts are damaged");
    const std::vector<Optimizer> groups = groups_in(from.data());
    for (size_t group = 0; group < groups.size(); ++group) state_.check_group(group, groups[group]);
  });
  const std::vector<uint64_t> prints = ctx_.mesh.all().share(print, kImport);
  require(std::count(prints.begin(), prints.end(), print) == ctx_.layout.ranks(),
          "the ranks' states are from different moments");
}

void LocalState::read(const std::byte* from) const {
  const std::vector<Optimizer> groups = groups_in(from);
  for (size_t group = 0; group < groups.size(); ++group) state_.set_group(group, groups[group]);
  for_each_part([&](Buffer part, size_t offset) {
    ctx_.device().copy_now(part.data, from + offset, part.bytes());
  });
}

}  // namespace shardwise
