// Which of an archive's parameters go where in an engine, by name, and what does not fit.
#pragma once

#include "checkpoint/archive.hpp"
#include "sharding/optim/state.hpp"

namespace shardwise::checkpoint {

struct Match {
  struct Pair {
    // Both are owners.
    size_t param;
    const StoredParam* stored;
    // Whether the optimizer state fits too.
    bool has_state;
  };

  // The names in `skipped` count as being on neither side.
  Match(Archive& archive, const Config& config, const OptimizerState& optimizer, bool weights_only,
        const std::set<std::string>& skipped);

  // A line for each kind of difference, with at most `limit` names. Empty if everything fits.
  std::string differences(size_t limit) const;

  std::vector<Pair> pairs;
  // The settings for those of the engine's groups that get any.
  std::map<size_t, Optimizer> groups;
  // For each kind, what differs.
  std::map<std::string, std::vector<std::string>> misfits;

 private:
  std::vector<const StoredParam*> find_sources(Archive& archive, const Config& config,
                                               const std::set<std::string>& skipped);
  void match_groups(const Archive& archive, const Config& config,
                    const std::vector<Optimizer>& own);
};

}  // namespace shardwise::checkpoint
