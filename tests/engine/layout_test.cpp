#include "sharding/layout.hpp"

#include <gtest/gtest.h>

#include <random>

namespace shardwise {
namespace {

constexpr const ElementType* kF32 = &element_type(Dtype::kF32);
constexpr const ElementType* kF16 = &element_type(Dtype::kF16);
constexpr const ElementType* kBF16 = &element_type(Dtype::kBF16);

TEST(Layout, OrdersBucketsByWhenABackwardPassCompletesThem) {
  const Config config{.params = {{"a", kBF16, {10}},
                                 {"b", kF32, {10}},
                                 {"c", kF32, {10}},
                                 {"d", kF32, {10}},
                                 {"e", kBF16, {10}}},
                      .groups = {},
                      .bucket_bytes = 80};
  std::vector<std::vector<size_t>> members;
  const Layout layout(config, 2);
  for (const Bucket& bucket : layout.buckets()) members.push_back(bucket.params);
  EXPECT_EQ(members, (std::vector<std::vector<size_t>>{{3, 2}, {1}, {4, 0}}));
}

TEST(Layout, GivesEveryElementToExactlyOneRank) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 200; ++trial) {
    const int ranks = 1 + static_cast<int>(random() % 9);
    Config config;
    config.bucket_bytes = 1 + random() % 4000;
    for (size_t count = 1 + random() % 12; count > 0; --count) {
      const auto extent = static_cast<int64_t>(random() % 3 == 0 ? random() % 3 : random() % 900);
      config.params.push_back({"", random() % 2 == 0 ? kF32 : kF16, {extent}});
    }
    config.stage = trial % 2 == 0 ? 2 : 3;
    for (Param& param : config.params) param.unit = random() % config.params.size();
    const Layout layout(config, ranks);
    std::vector<size_t> covered(config.params.size());
    for (size_t bucket = 0; bucket < layout.buckets().size(); ++bucket) {
      const size_t slice = layout.buckets()[bucket].count / ranks;
      size_t end = 0;
      for (int rank = 0; rank < ranks; ++rank) {
        for (const Fragment& fragment : layout.fragments(bucket, rank, ranks)) {
          const size_t start = rank * slice + fragment.offset;
          ASSERT_EQ(config.params[fragment.param].dtype(), layout.buckets()[bucket].dtype);
          ASSERT_EQ(start, layout.placement(fragment.param).offset + covered[fragment.param]);
          ASSERT_EQ(fragment.first, covered[fragment.param]);
          ASSERT_GE(start, end);
          ASSERT_EQ(start % Layout::kAlignment, 0);
          ASSERT_LE(fragment.offset + fragment.count, slice);
          covered[fragment.param] += fragment.count;
          end = start + fragment.count;
        }
      }
    }
    for (size_t i = 0; i < covered.size(); ++i) ASSERT_EQ(covered[i], config.params[i].shape[0]);
  }
}

}  // namespace
}  // namespace shardwise
