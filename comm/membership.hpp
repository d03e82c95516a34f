// Who a process is within its job.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "core/text.hpp"

namespace shardwise {

constexpr int kMaxRanks = 512;

struct Membership {
  int rank = 0;
  int size = 1;
  // The same on all ranks, and on no others.
  std::string job;
  double timeout = 0;
};

// Fills in from the environment what is -1, absent or 0, and checks the whole.
Membership resolve_membership(int rank, int size, const std::optional<std::string>& job,
                              double timeout);

// This process's place among the job's ranks on this machine, if a launcher has said.
std::optional<int> launcher_local_rank();
std::optional<int> launcher_local_size();

// "rank 2", or "ranks 2, 5".
inline std::string name_ranks(const std::vector<int>& ranks) {
  std::string names;
  for (const int rank : ranks) names += cat(names.empty() ? "" : ", ", rank);
  return cat(ranks.size() == 1 ? "rank " : "ranks ", names);
}

}  // namespace shardwise
