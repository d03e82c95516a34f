// Which of an archive's parameters go where in an engine, by name, and what does not fit.
#pragma once

#include "checkpoint/archive.hpp"
#include "sharding/optimizer_state.hpp"

namespace shardwise::checkpoint {

struct Match {
  struct Pair {
    // Both are owners.
    size_t param;
    const StoredParam* stored;
    // Whether the optimizer state fits too.
    bool has_state;
  };

  Match(const Archive& archive, const Config& config, const OptimizerState& optimizer,
        bool weights_only);

  // A line for each kind of difference, with at most `limit` names. Empty if everything fits.
  std::string differences(size_t limit) const;

  std::vector<Pair> pairs;
  bool has_groups = false;
  // For each kind, what differs.
  std::map<std::string, std::vector<std::string>> misfits;
};

}  // namespace shardwise::checkpoint
