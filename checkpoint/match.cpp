#include "checkpoint/match.hpp"

#include <algorithm>

namespace shardwise::checkpoint {
namespace {

// Whether a stored type loads into an engine's. The trainable floats are cast. A caller may also
// keep the bits of a type that the library does not compute with in an integer of that size.
bool converts(const ElementType& from, const ElementType& to) {
  using Kind = ElementType::Kind;
  if (from.is_trainable()) return to.is_trainable();
  const bool is_raw = !from.is_arithmetic && from.kind != Kind::kComplex;
  return &from == &to ||
         (is_raw && to.is_arithmetic && to.kind == Kind::kInteger && to.bits == from.bits);
}

std::string names_of(const std::vector<std::string>& states) {
  return states.empty() ? "none" : joined(states, ", ");
}

}  // namespace

Match::Match(Archive& archive, const std::vector<EngineState>& engines, bool weights_only,
             const Naming& naming) {
  for (const EngineState& engine : engines) {
    const Config& config = engine.context.config;
    EngineMatch match{.engine = engine};
    const std::vector<const StoredParam*> sources = find_sources(archive, config, naming);
    for (size_t i = 0; i < sources.size(); ++i) {
      if (config.params[i].tie || naming.skips(config.params[i].name)) continue;
      const bool is_frozen = config.params[i].role == Role::kFrozen;
      if (sources[i] == nullptr && is_frozen && archive.manifest().frozen_checksum) {
        match.frozen.push_back(i);
      } else {
        match_param(match, i, sources[i], weights_only);
      }
    }
    if (!weights_only) match_groups(match, archive.manifest());
    engines_.push_back(std::move(match));
  }
  for (const StoredParam& stored : archive.manifest().params) {
    if (claimed_.contains(&stored) || naming.skipped.contains(stored.name)) continue;
    mismatches_["extra"].push_back(in_quotes(stored.name));
  }
}

// Returns the stored owner for each of an engine's owners, or null. A tied tensor may be stored
// under any of its names, or under several, whose first values must then be equal.
std::vector<const StoredParam*> Match::find_sources(Archive& archive, const Config& config,
                                                    const Naming& naming) {
  constexpr size_t kCompared = size_t{1} << 16;
  std::vector<const StoredParam*> sources(config.params.size());
  for (size_t i = 0; i < sources.size(); ++i) {
    const std::string& name = config.params[i].name;
    const auto renamed = naming.renamed.find(name);
    const StoredParam* named =
        archive.find(renamed == naming.renamed.end() ? name : renamed->second);
    if (named == nullptr || naming.skips(name)) continue;
    claimed_.insert(named);
    const StoredParam& stored = archive.owner(*named);
    const StoredParam*& source = sources[config.owner(i)];
    if (source == nullptr) source = &stored;
    if (source != &stored &&
        archive.sample(*source, kCompared) != archive.sample(stored, kCompared)) {
      mismatches_["tied here, but different there"].push_back(
          cat(in_quotes(stored.name), " and ", in_quotes(source->name)));
    }
  }
  return sources;
}

// Adds a parameter to `match` if `stored` fits it, and notes whatever does not fit.
void Match::match_param(EngineMatch& match, size_t index, const StoredParam* stored,
                        bool weights_only) {
  const Param& param = match.engine.context.config.params[index];
  if (stored == nullptr) return mismatches_["missing"].push_back(in_quotes(param.name));
  if (stored->shape != param.shape || !converts(*stored->type, *param.type)) {
    const StoredParam wanted{.name = param.name, .type = param.type, .shape = param.shape};
    return mismatches_["another shape or type"].push_back(cat(
        in_quotes(param.name), " (", stored->describe(), " there, ", wanted.describe(), " here)"));
  }
  const bool wants_state = !weights_only && param.role == Role::kTrained;
  const std::vector<std::string> states = optimizer_states(saved_states(match.engine, index));
  const std::vector<std::string> stored_states = optimizer_states(stored->states);
  const bool fits = std::ranges::is_permutation(states, stored_states);
  if (wants_state && !fits) {
    mismatches_["other optimizer state"].push_back(cat(in_quotes(param.name), " (",
                                                       names_of(stored_states), " there; ",
                                                       names_of(states), " here)"));
  }
  match.params.push_back({.param = index, .stored = stored, .has_state = wants_state && fits});
}

// Gives each group the settings that its parameters had, whatever its number was. Likewise the
// engine gets the loss scale that its parameters had.
void Match::match_groups(EngineMatch& match, const Manifest& manifest) {
  std::set<size_t> refused;
  match.scaler = manifest.scaler;
  for (const ParamMatch& each : match.params) {
    const Param& param = match.engine.context.config.params[each.param];
    if (param.role != Role::kTrained || each.stored->role != Role::kTrained) continue;
    const auto& [saved, scaler] = manifest.groups[each.stored->group];
    if (scaler) match.scaler = scaler;
    const Optimizer& own = match.engine.optimizer.groups()[param.group];
    const Optimizer& taken = match.groups.emplace(param.group, saved).first->second;
    const bool fits = saved.algorithm == own.algorithm && saved.moments() == own.moments();
    if (fits && saved == taken) continue;
    refused.insert(param.group);
    mismatches_["another group"].push_back(
        cat(in_quotes(param.name), " (", saved.describe(), " there, but its group here ",
            fits ? "gets " + taken.describe() : "has " + own.describe(), ")"));
  }
  for (const size_t group : refused) match.groups.erase(group);
}

void Match::note_other_frozen() {
  mismatches_["other frozen weights"].emplace_back(
      "it was saved without them, and those here differ in a name, a shape or a value. Load the "
      "same base model first");
}

std::string Match::differences(size_t limit) const {
  return joined(mismatches_, "\n", [&](const auto& mismatch) {
    const auto& [kind, items] = mismatch;
    const size_t shown = std::min(items.size(), limit);
    return cat(kind, ": ", joined(std::span(items).first(shown), ", "),
               shown < items.size() ? cat(" and ", items.size() - shown, " more") : "");
  });
}

}  // namespace shardwise::checkpoint
