// Which ranks share a machine. They may be any of them, and any number.
#pragma once

#include <algorithm>
#include <map>
#include <vector>

#include "comm/membership.hpp"

namespace shardwise {

class Machines {
 public:
  // Ranks with equal `ids` share a machine. Machines are numbered in the order of their leaders.
  template <class Id>
  explicit Machines(const std::vector<Id>& ids) {
    std::map<Id, int> numbers;
    for (const Id& id : ids) {
      const int machine = numbers.try_emplace(id, count()).first->second;
      if (machine == count()) members_.emplace_back();
      local_ranks_.push_back(static_cast<int>(members_[machine].size()));
      members_[machine].push_back(ranks());
      machines_.push_back(machine);
    }
  }

  // Treats every rank as if it had a machine to itself.
  static Machines one_rank_each(int ranks) { return Machines(all_ranks(ranks)); }

  int ranks() const { return static_cast<int>(machines_.size()); }
  int count() const { return static_cast<int>(members_.size()); }
  // The machine of `rank`.
  int of(int rank) const { return machines_[rank]; }
  int local_rank(int rank) const { return local_ranks_[rank]; }
  const std::vector<int>& members(int machine) const { return members_[machine]; }
  // The ranks on the machine of `rank`, itself included.
  const std::vector<int>& local_peers(int rank) const { return members_[of(rank)]; }
  bool are_equally_large() const {
    return std::ranges::all_of(members_,
                               [&](auto& each) { return each.size() == members_[0].size(); });
  }
  // A machine's leader is its lowest rank.
  int leader(int machine) const { return members_[machine][0]; }
  bool is_leader(int rank) const { return local_rank(rank) == 0; }

  // The delegate of `rank` on `machine`: the rank there that reduces for it and receives from it.
  // On its own machine a rank is its own delegate.
  int delegate(int machine, int rank) const {
    return members_[machine][local_ranks_[rank] % members_[machine].size()];
  }

 private:
  std::vector<int> machines_;
  std::vector<int> local_ranks_;
  std::vector<std::vector<int>> members_;
};

}  // namespace shardwise
