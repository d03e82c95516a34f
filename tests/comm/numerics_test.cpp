// Reductions and sharded norms at the edges of their types.
#include <cmath>

#include "tests/support/ranks.hpp"

namespace shardwise::test {
namespace {

Values all_reduce(const Rank& rank, sw_comm* comm, sw_dtype dtype, sw_op op, const Values& values,
                  void* memory = nullptr) {
  const Array array(rank.device, dtype, values, 0, memory);
  rank.pause();
  sw::check(sw_all_reduce(array.data(), array.data(), values.size(), dtype, op, comm, nullptr));
  sw::check(sw_comm_wait(comm));
  return array.read();
}

using Reductions = OnEachDevice;
RUN_ON_EACH_DEVICE(Reductions);

TEST_P(Reductions, KeepNanInMinimumAndMaximum) {
  run_staggered({device(), 2}, [](const Rank& rank, sw_comm* comm) {
    for (const sw_dtype dtype : {SW_F64, SW_F32, SW_F16, SW_BF16}) {
      for (const sw_op op : {SW_OP_MIN, SW_OP_MAX}) {
        EXPECT_TRUE(same(all_reduce(rank, comm, dtype, op, rank.values({{NAN}, {5}})), {NAN}));
        EXPECT_TRUE(same(all_reduce(rank, comm, dtype, op, rank.values({{5}, {NAN}})), {NAN}));
      }
    }
  });
}

TEST_P(Reductions, RoundSixteenBitResultsOnce) {
  run_staggered({device(), 3}, [](const Rank& rank, sw_comm* comm) {
    const Values values = rank.values({{256, 1, 1}, {1, 256, 1}, {1, 1, 256}});
    EXPECT_TRUE(same(all_reduce(rank, comm, SW_BF16, SW_OP_SUM, values), {258, 258, 258}));
  });
  run_staggered({device(), 2}, [](const Rank& rank, sw_comm* comm) {
    const Values values = {40000, 0x1p-24};
    EXPECT_TRUE(same(all_reduce(rank, comm, SW_F16, SW_OP_AVG, values), values));
  });
}

TEST_P(Reductions, AverageIntegersWithoutOverflow) {
  run_connected({device(), 2}, [](const Rank& rank, sw_comm* comm) {
    const auto average = [&](sw_dtype dtype, const Values& values) {
      return all_reduce(rank, comm, dtype, SW_OP_AVG, values);
    };
    EXPECT_TRUE(same(average(SW_U8, rank.values({{200}, {251}})), {225}));
    EXPECT_TRUE(same(average(SW_I32, rank.values({{2e9, -1}, {2e9, -2}})), {2e9, -1}));
    EXPECT_TRUE(same(average(SW_I64, {0x1.8p62, -0x1.8p62}), {0x1.8p62, -0x1.8p62}));
  });
}

TEST_P(Reductions, OrderAndAverageUnsignedIntegersPastTheSignedRange) {
  run_connected({device(), 2}, [](const Rank& rank, sw_comm* comm) {
    for (const auto& [dtype, top] :
         {std::pair{SW_U64, 0x1p64}, {SW_U32, 0x1p32}, {SW_U16, 0x1p16}}) {
      const Values values = rank.values({{top * 0.75, top / 4}, {top * 0.875, top * 0.75}});
      EXPECT_TRUE(same(all_reduce(rank, comm, dtype, SW_OP_AVG, values), {top * 0.8125, top / 2}));
      EXPECT_TRUE(same(all_reduce(rank, comm, dtype, SW_OP_MIN, values), {top * 0.75, top / 4}));
      EXPECT_TRUE(same(all_reduce(rank, comm, dtype, SW_OP_SUM, values), {top * 0.625, 0}));
      EXPECT_TRUE(same(all_reduce(rank, comm, dtype, SW_OP_XOR, values), {top / 8, top / 2}));
    }
  });
}

TEST_P(Reductions, KeepBoolsAtZeroOrOne) {
  run_connected({device(), 3}, [](const Rank& rank, sw_comm* comm) {
    const Values flags = rank.values({{0, 1, 1, 1}, {0, 0, 1, 1}, {0, 0, 0, 1}});
    for (const sw_op op : {SW_OP_SUM, SW_OP_MAX, SW_OP_OR}) {
      EXPECT_TRUE(same(all_reduce(rank, comm, SW_BOOL, op, flags), {0, 1, 1, 1}));
    }
    for (const sw_op op : {SW_OP_PROD, SW_OP_MIN, SW_OP_AND}) {
      EXPECT_TRUE(same(all_reduce(rank, comm, SW_BOOL, op, flags), {0, 0, 0, 1}));
    }
    EXPECT_TRUE(same(all_reduce(rank, comm, SW_BOOL, SW_OP_XOR, flags), {0, 1, 0, 1}));
  });
}

// On a GPU the simulator gets every 17th pair of codes.
TEST_P(Reductions, AddAndMultiplyEveryPairOfEightBitFloats) {
  run_connected({device(), 2}, [](const Rank& rank, sw_comm* comm) {
    for (const sw_dtype dtype : {SW_F8_E4M3, SW_F8_E5M2}) {
      Values own;
      Values sums;
      Values products;
      for (int pair = 0; pair < 1 << 16; pair += on_host() ? 1 : 17) {
        const Values both = decode(dtype, {std::byte(pair >> 8), std::byte(pair & 0xFF)});
        own.push_back(both[rank.rank]);
        sums.push_back(round_to(dtype, both[0] + both[1]));
        products.push_back(round_to(dtype, both[0] * both[1]));
      }
      EXPECT_TRUE(same(all_reduce(rank, comm, dtype, SW_OP_SUM, own), sums));
      EXPECT_TRUE(same(all_reduce(rank, comm, dtype, SW_OP_PROD, own), products));
    }
  });
}

TEST_P(Reductions, ScaleASumBeforeTheyRoundIt) {
  run_connected({device(), 3}, [](const Rank& rank, sw_comm* comm) {
    sw_op eighth = SW_OP_SUM;
    sw::check(sw_op_create_scaled_sum(comm, 0.125, &eighth));
    // The sums of the narrow types are past their ranges.
    for (const auto& [dtype, unit] :
         {std::pair{SW_F64, 1.0}, {SW_F32, 1.0}, {SW_F16, 0x1p13}, {SW_F8_E4M3, 64.0}}) {
      for (const size_t count : {1, on_host() ? 70'001 : 301}) {
        const Values values(count, rank.pick({3, 4, 5}) * unit);
        EXPECT_TRUE(same(all_reduce(rank, comm, dtype, eighth, values), Values(count, 1.5 * unit)));
      }
    }
    sw::check(sw_op_destroy(comm, eighth));
    EXPECT_TRUE(fails(sw_all_reduce(nullptr, nullptr, 0, SW_F32, eighth, comm, nullptr),
                      SW_ERROR_ARGUMENT, {"not a valid sw_op"}));
  });
}

TEST_P(Reductions, RefuseOperationsThatTheirTypeLacksAndScalesThatDiffer) {
  run_connected({device(), 2}, [](const Rank& rank, sw_comm* comm) {
    sw_op scaled = SW_OP_SUM;
    sw::check(sw_op_create_scaled_sum(comm, rank.pick({0.5, 0.25}), &scaled));
    const Array array(rank.device, SW_F32, {1});
    const auto reduce = [&](sw_dtype dtype, sw_op op) {
      const sw_status status =
          sw_all_reduce(array.data(), array.data(), 1, dtype, op, comm, nullptr);
      return status != SW_OK ? status : sw_comm_wait(comm);
    };
    EXPECT_TRUE(fails(reduce(SW_F32, SW_OP_XOR), SW_ERROR_ARGUMENT, {"xor", "f32"}));
    EXPECT_TRUE(fails(reduce(SW_BOOL, SW_OP_AVG), SW_ERROR_ARGUMENT, {"average", "bool"}));
    EXPECT_TRUE(fails(reduce(SW_I32, scaled), SW_ERROR_ARGUMENT, {"scale", "i32"}));
    EXPECT_TRUE(fails(reduce(SW_F32, scaled), SW_ERROR_MISMATCH, {"times 0.5", "times 0.25"}));
  });
}

// Over NCCL each of these values travels in 16 bytes, so they pass through its staging in two
// parts.
TEST_P(Reductions, AverageMoreLargeIntegersThanFitInStaging) {
  run_connected({device(), 2}, [](const Rank& rank, sw_comm* comm) {
    constexpr size_t kCount = (1 << 19) + 70;
    const auto value = [](size_t i) { return (static_cast<double>(i) - 1000) * 0x1p42; };
    Values own(2 * kCount);
    Values expected(kCount);
    for (size_t i = 0; i < own.size(); ++i) own[i] = value(i) + rank.rank * 0x1p32;
    for (size_t i = 0; i < kCount; ++i) expected[i] = value(rank.rank * kCount + i) + 0x1p31;
    const Array send(rank.device, SW_I64, own);
    const Array recv(rank.device, SW_I64, Values(kCount));
    sw::check(
        sw_reduce_scatter(send.data(), recv.data(), kCount, SW_I64, SW_OP_AVG, comm, nullptr));
    sw::check(sw_comm_wait(comm));
    EXPECT_TRUE(same(recv.read(), expected));
  });
}

// NCCL promises no order, as docs/failures.md says.
TEST(SharedMemory, AddsInRankOrderOnEveryPath) {
  run_staggered({SW_DEVICE_HOST, 3}, [](const Rank& rank, sw_comm* comm) {
    void* shared = nullptr;
    sw::check(sw_comm_alloc(comm, (4 << 20) + Array::kSlack, &shared));
    for (const size_t count : {1, 1000, 1 << 20}) {
      const Values values(count, rank.pick({1e8, 1.0, -1e8}));
      for (void* memory : {static_cast<void*>(nullptr), shared}) {
        EXPECT_TRUE(same(all_reduce(rank, comm, SW_F32, SW_OP_SUM, values, memory), Values(count)));
      }
    }
  });
}

struct Clipped {
  double norm;
  Values shard;
};

Clipped clip_to_one(const Rank& rank, sw_comm* comm, sw_dtype dtype, const Values& shard,
                    double p) {
  const Tensors tensors(make_context(rank.device).get(), {Array(rank.device, dtype, shard)});
  const Array norm(rank.device, SW_F64, {-1});
  const TestStream stream(rank.device);
  rank.pause();
  sw::check(sw_norm(tensors, p, norm.data<double>(), comm, stream));
  sw::check(sw_clip_by_norm(tensors, norm.data<double>(), 1, stream));
  stream.sync();
  return {norm.scalar(), tensors.read()[0]};
}

using ShardedClipping = OnEachDevice;
RUN_ON_EACH_DEVICE(ShardedClipping);

TEST_P(ShardedClipping, SurvivesNormsPastTheRangeOfTheType) {
  run_staggered({device(), 2}, [](const Rank& rank, sw_comm* comm) {
    for (const auto& [dtype, unit] :
         {std::pair{SW_F16, 100.0}, {SW_F16, 16000.0}, {SW_F32, 1e19}}) {
      const double share = rank.pick({3, 4});
      const Clipped result = clip_to_one(rank, comm, dtype, {share * unit}, 2);
      EXPECT_NEAR(result.norm / unit, 5, 1e-6);
      EXPECT_NEAR(result.shard[0], round_to(dtype, share / 5), 1e-6);
    }
  });
}

TEST_P(ShardedClipping, TakesEveryPAndRanksWithNothing) {
  run_staggered({device(), 3}, [](const Rank& rank, sw_comm* comm) {
    for (const auto& [p, norm] :
         {std::pair{1.0, 7.0}, {2.0, 5.0}, {HUGE_VAL, 4.0}, {3.0, std::cbrt(91.0)}}) {
      const Clipped result = clip_to_one(rank, comm, SW_F32, rank.values({{3}, {-4}, {}}), p);
      EXPECT_NEAR(result.norm, norm, 1e-6);
      EXPECT_TRUE(close(result.shard, rank.values({{3 / norm}, {-4 / norm}, {}}), 1e-6));

      const Values zeros = rank.values({{0}, {0}, {}});
      const Clipped unchanged = clip_to_one(rank, comm, SW_F32, zeros, p);
      EXPECT_EQ(unchanged.norm, 0);
      EXPECT_TRUE(same(unchanged.shard, zeros));
    }
  });
}

TEST_P(ShardedClipping, TellsEveryRankOfOneRanksNanOrInfinity) {
  run_connected({device(), 2}, [](const Rank& rank, sw_comm* comm) {
    for (const double p : {2.0, HUGE_VAL}) {
      for (const double bad : {NAN, INFINITY}) {
        const Values shard = rank.values({{9}, {bad}});
        const Clipped result = clip_to_one(rank, comm, SW_BF16, shard, p);
        EXPECT_TRUE(same({result.norm}, {bad}));
        EXPECT_TRUE(same(result.shard, shard));
      }
    }
  });
}

}  // namespace
}  // namespace shardwise::test
