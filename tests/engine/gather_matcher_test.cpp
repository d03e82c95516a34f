#include "comm/reads/gather_matcher.hpp"

#include <gtest/gtest.h>

#include <array>
#include <deque>
#include <functional>
#include <map>
#include <random>

namespace shardwise::reads {
namespace {

// Six ranks, of which 0 and 1 have matchers. Ranks 1 to 3 are children of 0, and 4 and 5 of 1.
// Messages keep their order between two ranks, and otherwise arrive in any.
class Tree {
 public:
  static constexpr int kRanks = 6;
  static constexpr uint64_t kGathers = 5;

  Tree(unsigned seed, bool is_unruly) : random_(seed), is_unruly_(is_unruly) {}

  // Returns how many ranks were told "together" at each position.
  std::map<uint64_t, int> run() {
    for (int turn = 0; turn < 5000; ++turn) {
      act(static_cast<int>(random_() % kRanks));
      auto link = std::next(links_.begin(), static_cast<long>(random_() % links_.size()));
      if (link->second.empty()) continue;
      const auto deliver = std::move(link->second.front());
      link->second.pop_front();
      deliver();
    }
    for (int rank = 0; rank < kRanks; ++rank) {
      EXPECT_TRUE(asked_[rank] == kGathers && !is_waiting_[rank]) << "rank " << rank << " hangs";
    }
    return together_;
  }

 private:
  bool misbehaves() { return is_unruly_ && random_() % 40 == 0; }

  void act(int rank) {
    const int matcher = rank == 1 || rank >= 4 ? 1 : 0;
    auto& link = links_[{rank, matcher}];
    if (is_waiting_[rank] && misbehaves()) {
      link.emplace_back([this, matcher, position = GatherPosition{0, asked_[rank]}] {
        send(matcher, matchers_[matcher].settle(position, Verdict::kAhead));
      });
    }
    if (is_waiting_[rank] || asked_[rank] == kGathers) return;
    is_waiting_[rank] = true;
    const GatherQuestion question{
        {0, ++asked_[rank]}, misbehaves() ? 1U : 0U, misbehaves() ? 0U : 1U};
    units_[rank] = question.unit;
    link.emplace_back([this, rank, matcher, question] {
      send(matcher, matchers_[matcher].ask({rank, 1}, question));
    });
  }

  void send(int from, const GatherMatcher::Messages& due) {
    for (const auto& answer : due.answers) {
      links_[{from, answer.first.rank}].emplace_back([this, answer] {
        const auto [asker, verdict] = answer;
        if (asker.ticket == 0) return send(1, matchers_[1].hear(verdict));
        receive(asker.rank, verdict);
      });
    }
    if (due.settled) {
      links_[{1, 0}].emplace_back([this, settled = *due.settled] {
        send(0, matchers_[0].settle(settled.first, settled.second));
      });
    }
    if (due.question) {
      links_[{1, 0}].emplace_back([this, question = *due.question] {
        send(0, matchers_[0].ask({1, 0}, question));
      });
    }
  }

  void receive(int rank, Verdict verdict) {
    EXPECT_TRUE(std::exchange(is_waiting_[rank], false));
    if (verdict != Verdict::kTogether) return;
    ++together_[asked_[rank]];
    EXPECT_EQ(agreed_.emplace(asked_[rank], units_[rank]).first->second, units_[rank]);
  }

  std::mt19937 random_;
  bool is_unruly_;
  std::array<GatherMatcher, 2> matchers_{GatherMatcher(4, true), GatherMatcher(3, false)};
  std::map<std::pair<int, int>, std::deque<std::function<void()>>> links_;
  std::array<uint64_t, kRanks> asked_{};
  std::array<uint64_t, kRanks> units_{};
  std::array<bool, kRanks> is_waiting_{};
  std::map<uint64_t, int> together_;
  std::map<uint64_t, uint64_t> agreed_;
};

TEST(GatherMatcher, SaysTogetherToRanksThatAgree) {
  for (unsigned seed = 0; seed < 20; ++seed) {
    EXPECT_EQ(Tree(seed, false).run(),
              (std::map<uint64_t, int>{{1, 6}, {2, 6}, {3, 6}, {4, 6}, {5, 6}}));
  }
}

TEST(GatherMatcher, SaysTogetherToAllOrNoneWhenRanksDifferOrGiveUp) {
  constexpr unsigned kSeeds = 300;
  size_t together = 0;
  for (unsigned seed = 0; seed < kSeeds; ++seed) {
    SCOPED_TRACE(seed);
    for (const auto& [position, ranks] : Tree(seed, true).run()) {
      EXPECT_EQ(ranks, Tree::kRanks) << "at " << position;
      ++together;
    }
  }
  EXPECT_GT(together, kSeeds / 2);
  EXPECT_LT(together, kSeeds * (Tree::kGathers - 1));
}

}  // namespace
}  // namespace shardwise::reads
