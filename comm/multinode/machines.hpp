// Which ranks share a machine. They may be any of them, and any number.
#pragma once

#include <map>
#include <vector>

#include "comm/membership.hpp"

namespace shardwise::multinode {

class Machines {
 public:
  // Ranks with equal names share one. Machines are numbered in the order of their lowest ranks.
  template <class Name>
  explicit Machines(const std::vector<Name>& names) {
    std::map<Name, int> numbers;
    for (const Name& name : names) {
      const int machine = numbers.try_emplace(name, count()).first->second;
      if (machine == count()) members_.emplace_back();
      local_ranks_.push_back(static_cast<int>(members_[machine].size()));
      members_[machine].push_back(ranks());
      machines_.push_back(machine);
    }
  }

  // Every rank as if it were alone.
  static Machines apart(int ranks) { return Machines(all_ranks(ranks)); }

  int ranks() const { return static_cast<int>(machines_.size()); }
  int count() const { return static_cast<int>(members_.size()); }
  int of(int rank) const { return machines_[rank]; }
  int local_rank(int rank) const { return local_ranks_[rank]; }
  const std::vector<int>& members(int machine) const { return members_[machine]; }
  const std::vector<int>& beside(int rank) const { return members_[of(rank)]; }
  int leader(int machine) const { return members_[machine][0]; }

  // The rank on `machine` that sums for `rank` and receives from it. On its own, that is itself.
  int delegate(int machine, int rank) const {
    return members_[machine][local_ranks_[rank] % members_[machine].size()];
  }

 private:
  std::vector<int> machines_;
  std::vector<int> local_ranks_;
  std::vector<std::vector<int>> members_;
};

}  // namespace shardwise::multinode
