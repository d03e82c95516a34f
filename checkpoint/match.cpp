#include "checkpoint/match.hpp"

#include <algorithm>
#include <set>

namespace shardwise::checkpoint {
namespace {

// The trainable floats are cast. A caller may also keep the bits of a type that the library does
// not compute with in an integer of that size.
bool converts(const ElementType& from, const ElementType& to) {
  using Kind = ElementType::Kind;
  if (from.is_trainable()) return to.is_trainable();
  const bool is_raw = !from.is_arithmetic && from.kind != Kind::kComplex;
  return &from == &to ||
         (is_raw && to.is_arithmetic && to.kind == Kind::kInteger && to.bits == from.bits);
}

std::string listed(const std::vector<std::string>& items, size_t limit = SIZE_MAX) {
  std::string text;
  for (size_t i = 0; i < std::min(items.size(), limit); ++i)
    text += cat(i == 0 ? "" : ", ", items[i]);
  return items.empty()          ? "none"
         : items.size() > limit ? cat(text, " and ", items.size() - limit, " more")
                                : text;
}

}  // namespace

// For each owner. A tied tensor may be stored under any of its names, or under several.
std::vector<const StoredParam*> Match::find_sources(Archive& archive, const Config& config,
                                                    const std::set<std::string>& skipped) {
  constexpr size_t kCompared = size_t{1} << 16;
  std::unordered_map<std::string_view, const StoredParam*> unclaimed;
  for (const StoredParam& stored : archive.manifest().params) {
    if (!skipped.contains(stored.name)) unclaimed.emplace(stored.name, &stored);
  }
  std::vector<const StoredParam*> sources(config.params.size());
  for (size_t i = 0; i < sources.size(); ++i) {
    const auto claimed = unclaimed.extract(config.params[i].name);
    if (!claimed) continue;
    const StoredParam& stored = archive.owner(*claimed.mapped());
    const StoredParam*& source = sources[config.owner(i)];
    if (source == nullptr) source = &stored;
    if (source == &stored ||
        archive.sample(*source, kCompared) == archive.sample(stored, kCompared))
      continue;
    misfits["tied here, but different there"].push_back(
        cat(in_quotes(stored.name), " and ", in_quotes(source->name)));
  }
  for (const StoredParam& stored : archive.manifest().params) {
    if (unclaimed.contains(stored.name)) misfits["extra"].push_back(in_quotes(stored.name));
  }
  return sources;
}

// A group gets the settings that its parameters had, whatever its number was.
void Match::match_groups(const Archive& archive, const Config& config,
                         const std::vector<Optimizer>& own) {
  std::set<size_t> refused;
  for (const Pair& pair : pairs) {
    const Param& param = config.params[pair.param];
    if (param.role != Role::kTrained || pair.stored->role != Role::kTrained) continue;
    const Optimizer& saved = archive.manifest().groups[pair.stored->group];
    const Optimizer& taken = groups.emplace(param.group, saved).first->second;
    const bool fits = saved.algorithm == own[param.group].algorithm &&
                      saved.moments() == own[param.group].moments();
    if (fits && saved == taken) continue;
    refused.insert(param.group);
    misfits["another group"].push_back(
        cat(in_quotes(param.name), " (", saved.describe(), " there, but its group here ",
            fits ? "gets " + taken.describe() : "has " + own[param.group].describe(), ")"));
  }
  for (const size_t group : refused) groups.erase(group);
}

Match::Match(Archive& archive, const Config& config, const OptimizerState& optimizer,
             bool weights_only, const std::set<std::string>& skipped) {
  const std::vector<const StoredParam*> sources = find_sources(archive, config, skipped);
  for (size_t i = 0; i < sources.size(); ++i) {
    const Param& param = config.params[i];
    const StoredParam* stored = sources[i];
    if (param.tie || skipped.contains(param.name)) continue;
    if (stored == nullptr) {
      misfits["missing"].push_back(in_quotes(param.name));
    } else if (stored->shape != param.shape || !converts(*stored->type, *param.type)) {
      const StoredParam wanted{"", param.type, param.shape};
      misfits["another shape or type"].push_back(cat(in_quotes(param.name), " (",
                                                     stored->describe(), " there, ",
                                                     wanted.describe(), " here)"));
    } else {
      const bool wants_state = !weights_only && param.role == Role::kTrained;
      const std::vector<std::string> names = optimizer.names(i);
      const bool fits = std::is_permutation(names.begin(), names.end(), stored->states.begin(),
                                            stored->states.end());
      if (wants_state && !fits) {
        misfits["other optimizer state"].push_back(cat(in_quotes(param.name), " (",
                                                       listed(stored->states), " there; ",
                                                       listed(names), " here)"));
      }
      pairs.push_back({i, stored, wants_state && fits});
    }
  }
  if (!weights_only) match_groups(archive, config, optimizer.groups());
}

std::string Match::differences(size_t limit) const {
  return joined(misfits, "\n", [&](const auto& kind) {
    return cat(kind.first, ": ", listed(kind.second, limit));
  });
}

}  // namespace shardwise::checkpoint
