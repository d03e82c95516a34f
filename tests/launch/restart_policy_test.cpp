// Which machines go on after a failure, for every way in which the network may be cut.
#include "launch/restart_policy.hpp"

#include <gtest/gtest.h>

#include <random>
#include <span>

namespace shardwise::launch {
namespace {

// The statuses of idle machines, which a test cuts into groups.
class Cluster {
 public:
  Cluster(int machines, int min_machines) : min_machines_(min_machines), statuses_(machines) {
    Attempt first;
    first.number = 1;
    for (int machine = 0; machine < machines; ++machine) first.members.push_back({machine, 0, 1});
    for (const Member& member : first.members) statuses_[member.machine].member = member;
    accept(first, machines, true);
  }

  // Returns what the leaders propose if each machine hears only those on its own side.
  std::vector<Attempt> proposals(const std::vector<int>& sides) {
    const auto machines = static_cast<int>(statuses_.size());
    for (MachineStatus& status : statuses_) {
      status.contacts.clear();
      for (const MachineStatus& other : statuses_) {
        const bool is_heard = sides[other.member.machine] == sides[status.member.machine];
        status.contacts.push_back({.member = other.member, .address = {}, .is_heard = is_heard});
      }
    }
    std::vector<Attempt> all;
    for (int machine = 0; machine < machines; ++machine) {
      View view;
      for (const Contact& contact : statuses_[machine].contacts) {
        Peer& peer = view.emplace_back(Peer{.member = contact.member, .loss = "is cut off"});
        if (contact.is_heard == 0) continue;
        peer.loss.clear();
        peer.status = std::make_shared<MachineStatus>(
            MachineStatus::unpack(statuses_[contact.member.machine].pack(), machines));
      }
      const SpawnRequest request{.machines = machines,
                                 .machine = machine,
                                 .master = {},
                                 .timeout = 600,
                                 .max_restarts = 1000,
                                 .min_machines = min_machines_};
      if (const auto attempt = propose_attempt(request, view, 0)) all.push_back(*attempt);
    }
    return all;
  }

  // The first `count` members accept the attempt, and then lose a machine.
  void accept(const Attempt& attempt, size_t count, bool is_confirmed) {
    for (const Member& member : std::span(attempt.members).first(count)) {
      MachineStatus& status = statuses_[member.machine];
      status.attempt = attempt;
      status.ending.cause = Ending::kLostMachine;
      if (is_confirmed) status.electorates.clear();
      status.electorates.push_back({attempt.number, is_confirmed, attempt.members});
    }
  }

  void replace(int machine) {
    MachineStatus fresh;
    fresh.member = {machine, statuses_[machine].member.incarnation + 1, 1};
    statuses_[machine] = fresh;
  }

 private:
  int min_machines_;
  std::vector<MachineStatus> statuses_;
};

std::vector<int> machines_of(const std::vector<Attempt>& proposals) {
  std::vector<int> machines;
  for (const Attempt& attempt : proposals) {
    for (const Member& member : attempt.members) machines.push_back(member.machine);
  }
  return machines;
}

TEST(RestartPolicy, LetsTheLargerSideGoOnOrOfEqualSidesThatWithTheLowestMachine) {
  EXPECT_EQ(machines_of(Cluster(3, 1).proposals({0, 1, 1})), (std::vector{1, 2}));
  EXPECT_EQ(machines_of(Cluster(4, 2).proposals({1, 0, 0, 1})), (std::vector{0, 3}));
  EXPECT_TRUE(Cluster(3, 1).proposals({0, 1, 2}).empty());
  EXPECT_TRUE(Cluster(4, 3).proposals({1, 0, 0, 1}).empty());
}

TEST(RestartPolicy, CountsTheVotesOfTheLastAttemptAndNotOfAllMachines) {
  Cluster cluster(5, 1);
  for (const std::vector<int>& sides : {std::vector{0, 0, 0, 1, 1}, {0, 0, 1, 1, 1}}) {
    const Attempt next = cluster.proposals(sides).at(0);
    cluster.accept(next, next.members.size(), true);
  }
  EXPECT_EQ(machines_of(cluster.proposals({0, 1, 1, 1, 1})), std::vector{0});
}

// Attempts are also cut short before all have accepted them, and launchers are replaced.
TEST(RestartPolicy, NeverLetsTwoSidesGoOn) {
  std::mt19937 random(1);
  int started = 0;
  for (int run = 0; run < 300; ++run) {
    const int machines = 2 + static_cast<int>(random() % 5);
    Cluster cluster(machines, 1 + static_cast<int>(random() % machines));
    for (int round = 0; round < 12; ++round) {
      if (random() % 5 == 0) cluster.replace(static_cast<int>(random() % machines));
      std::vector<int> sides(machines);
      const size_t side_count = 1 + random() % 3;
      for (int& side : sides) side = static_cast<int>(random() % side_count);
      const std::vector<Attempt> proposals = cluster.proposals(sides);
      ASSERT_LE(proposals.size(), 1) << "run " << run << ", round " << round;
      ASSERT_TRUE(side_count > 1 || proposals.size() == 1) << "a whole job does not go on";
      if (proposals.empty()) continue;
      const size_t members = proposals[0].members.size();
      const bool is_confirmed = random() % 2 == 0;
      cluster.accept(proposals[0], is_confirmed ? members : 1 + random() % members, is_confirmed);
      ++started;
    }
  }
  EXPECT_GT(started, 1000);
}

}  // namespace
}  // namespace shardwise::launch
