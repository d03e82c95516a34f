#include "sharding/local_state.hpp"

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

LocalState::LocalState(const Setting& setting, const Tensors& tensors, const OptimizerState& state,
                       const Tally& tally)
    : s_(setting), state_(state), scaler_{&tally.scaler()->progress, sizeof(Scaler::Progress)} {
  const auto line = [&](const auto&... parts) { text_ += cat(parts...) + '\0'; };
  line("local state of Shardwise " SHARDWISE_VERSION);
  line("shard ", s_.mesh.shards().rank(), " of ", s_.mesh.shards().size());
  line(state.groups().size(), " groups, ", s_.layout.param_count(), " parameters, ",
       s_.config.scaler ? "a scaler" : "no scaler");
  for (size_t param = 0; param < s_.layout.param_count(); ++param) {
    const Param& each = s_.config.params[param];
    if (each.tie) continue;
    for (const std::string& name : tensors.names(param)) {
      // Trained weights follow from their master.
      if (name == "grad" || name == "step" || (name == "weights" && each.role == Role::kTrained)) {
        continue;
      }
      const Holding shard = tensors.shard(param, name);
      line(shard.values.count, " elements from ", shard.first, " of \"", name, "\" of ",
           each.title(), " of ", each.describe());
      shards_.push_back(shard.values);
    }
  }
  line();
}

size_t LocalState::common_bytes() const {
  return state_.groups().size() * sizeof(Optimizer) + scaler_.bytes() + state_.steps().bytes();
}

size_t LocalState::bytes() const {
  size_t total = text_.size() + common_bytes() + sizeof(uint64_t);
  for (const Buffer& shard : shards_) total += shard.bytes();
  return total;
}

void LocalState::for_each_part(const std::function<void(Buffer, size_t)>& visit) const {
  size_t offset = text_.size() + state_.groups().size() * sizeof(Optimizer);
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
  std::memcpy(groups.data(), state + text_.size(), groups.size() * sizeof(Optimizer));
  return groups;
}

void LocalState::write(std::byte* to) const {
  std::copy(text_.begin(), text_.end(), reinterpret_cast<char*>(to));
  std::memcpy(to + text_.size(), state_.groups().data(),
              state_.groups().size() * sizeof(Optimizer));
  for_each_part([&](Buffer part, size_t offset) {
    s_.device().copy_now(to + offset, part.data, part.bytes());
  });
  const uint64_t print = fingerprint_of(to);
  std::memcpy(to + text_.size() + common_bytes(), &print, sizeof print);
}

void LocalState::check(std::span<const std::byte> from) const {
  uint64_t print = 0;
  s_.mesh.all().all_or_none(kImport, [&] {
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
  const std::vector<uint64_t> prints = s_.mesh.all().share(print, kImport);
  require(std::count(prints.begin(), prints.end(), print) == s_.layout.ranks(),
          "the ranks' states are from different moments: their step counts or settings differ");
}

void LocalState::read(const std::byte* from, Weights& weights, OptimizerState& state,
                      Stream stream) const {
  const std::vector<Optimizer> groups = groups_in(from);
  for (size_t group = 0; group < groups.size(); ++group) state.set_group(group, groups[group]);
  for_each_part([&](Buffer part, size_t offset) {
    s_.device().copy_now(part.data, from + offset, part.bytes());
  });
  for (size_t bucket = 0; bucket < s_.bucket_count(); ++bucket) {
    if (s_.layout.buckets()[bucket].role == Role::kBuffer) continue;
    weights.publish(bucket, state_.master(bucket), stream);
  }
}

}  // namespace shardwise
