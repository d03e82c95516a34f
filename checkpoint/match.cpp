#include "checkpoint/match.hpp"

#include <algorithm>

namespace shardwise::checkpoint {
namespace {

// Floats are cast. Other types must be the same, or be integers of the same size.
bool converts(const ElementType& from, Dtype to) {
  if (from.is_castable()) return is_trainable(to);
  return from.dtype == to && (from.is_exact || is_integer(to));
}

std::string listed(const std::vector<std::string>& items, size_t limit = SIZE_MAX) {
  std::string text;
  for (size_t i = 0; i < std::min(items.size(), limit); ++i)
    text += cat(i == 0 ? "" : ", ", items[i]);
  return items.empty()          ? "none"
         : items.size() > limit ? cat(text, " and ", items.size() - limit, " more")
                                : text;
}

std::string kinds_of(const std::vector<Optimizer>& groups) {
  std::vector<std::string> kinds(groups.size());
  std::transform(groups.begin(), groups.end(), kinds.begin(), [](const Optimizer& group) {
    const std::string settings = group.describe();
    return cat(settings.substr(0, settings.find('(')),
               group.moments() == 1 ? " with momentum" : "");
  });
  return listed(kinds);
}

}  // namespace

Match::Match(const Archive& archive, const Config& config, const OptimizerState& optimizer,
             bool weights_only) {
  std::unordered_map<std::string_view, const StoredParam*> unclaimed;
  for (const StoredParam& stored : archive.manifest().params)
    unclaimed.emplace(stored.name, &stored);
  // A tied tensor may be stored under any of its names.
  std::vector<const StoredParam*> sources(config.params.size());
  for (size_t i = 0; i < sources.size(); ++i) {
    const auto claimed = unclaimed.extract(config.params[i].name);
    if (claimed && sources[config.owner(i)] == nullptr)
      sources[config.owner(i)] = &archive.owner(*claimed.mapped());
  }
  for (const StoredParam& stored : archive.manifest().params) {
    if (unclaimed.contains(stored.name)) misfits["extra"].push_back(in_quotes(stored.name));
  }

  bool trains = false;
  for (size_t i = 0; i < sources.size(); ++i) {
    const Param& param = config.params[i];
    const StoredParam* stored = sources[i];
    if (param.tie) continue;
    if (stored == nullptr) {
      misfits["missing"].push_back(in_quotes(param.name));
    } else if (stored->shape != param.shape || !converts(*stored->type, param.dtype)) {
      const StoredParam wanted{"", &element_type(param.dtype), param.shape};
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
      trains |= wants_state;
    }
  }

  const std::string there = kinds_of(archive.manifest().groups);
  const std::string here = kinds_of(optimizer.groups());
  has_groups = trains && there == here;
  if (trains && !has_groups)
    misfits["other groups"].push_back(cat(there, " there; ", here, " here"));
}

std::string Match::differences(size_t limit) const {
  std::string text;
  for (const auto& [kind, items] : misfits)
    text += cat(text.empty() ? "" : "\n", kind, ": ", listed(items, limit));
  return text;
}

}  // namespace shardwise::checkpoint
