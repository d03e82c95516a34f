// Gradients and weights that cross between machines in 8 or 4 bits.
#include "tests/engine/small_model.hpp"
#include "tests/support/codecs.hpp"

namespace shardwise::test {
namespace {

constexpr std::array kLinear = {SW_CODEC_INT8, SW_CODEC_INT4};

class Compression : public EngineTest {
 protected:
  using CodecBody = std::function<void(const Rank&, sw_comm*, sw_codec)>;

  void SetUp() override {
    if (is_over_p2p()) GTEST_SKIP() << "p2p does not cross machines";
  }

  static void with_each_codec(int ranks, const CodecBody& body) {
    run_connected(on_two_machines(device(), ranks), [&](const Rank& rank, sw_comm* comm) {
      for (const sw_codec codec : kLinear) {
        SCOPED_TRACE("codec " + std::to_string(codec));
        body(rank, comm, codec);
      }
    });
  }
};
RUN_ON_EACH_DEVICE(Compression);

double largest(const Values& values) { return p_norm(values, HUGE_VAL); }

// Multiples of 1/64 up to 1, so that sums are exact. Each block's sum on a machine has an odd
// number of them as its largest, so that no value is halfway between two codes.
Values gradient_of(int rank, size_t count) {
  Values values = random_values(rank + 1, count, SW_F32, 0.9);
  for (size_t i = 0; i < count; ++i) {
    values[i] = (i % 64 == 0 ? (rank < 2 ? 63 : 62) : std::round(64 * values[i])) / 64;
  }
  return values;
}

// The sum of the owner's machine, plus the other's as it comes through the codec.
Values expected_sum(int ranks, size_t count, sw_codec codec) {
  std::array<Values, 2> partials = {Values(count), Values(count)};
  for (int rank = 0; rank < ranks; ++rank)
    partials[rank % 2] = partials[rank % 2] + gradient_of(rank, count);
  const ReferenceCodec reference(codec);
  const std::array sums = {partials[0] + reference.round_trip(partials[1]),
                           partials[1] + reference.round_trip(partials[0])};
  const size_t slice = ((count + 63) / 64 + ranks - 1) / ranks * 64;
  Values expected(count);
  for (size_t i = 0; i < count; ++i) expected[i] = sums[i / slice % 2][i];
  return expected;
}

// The first parameter leaves huge values in the slots, where the last one then has its padding.
TEST_P(Compression, GradientsAreSummedInsideAMachineAndThenEncodedOnce) {
  for (const int ranks : {2, 3, 4}) {
    with_each_codec(ranks, [](const Rank& rank, sw_comm* comm, sw_codec codec) {
      const size_t count = on_host() ? 70'001 : 1001;
      for (const sw_dtype dtype : {SW_F32, SW_BF16}) {
        const SmallParam large{"a", Values(count + 100), {}, dtype};
        SmallParam other = large;
        other.name = "b";
        SmallModel model(rank, 2, {{"w", Values(count), {}, dtype}, large, other});
        model.options.compress = codec;
        model.create(comm);
        const Values huge(count + 100, 1e30);
        for (const size_t param : {2, 1}) {
          model.add(param, huge);
          sw::check(sw_engine_grad_ready(model, param, model.stream));
        }
        model.backward({gradient_of(rank.rank, count)});
        EXPECT_TRUE(close(read_alone(model, 0, "grad/sum", count, SW_F32, model.stream),
                          expected_sum(rank.size, count, codec), 1e-6));
        sw::check(sw_engine_skip(model, model.stream));
      }
    });
  }
}

// The other machine's share of the small ones is below half a code, so the owner's own is left.
TEST_P(Compression, ReplicasGetSumsThatAreSmallForTheirBlock) {
  with_each_codec(2, [](const Rank& rank, sw_comm* comm, sw_codec codec) {
    SmallModel model(rank, 0, {{"w", Values(128)}});
    model.options.compress = codec;
    model.create(comm);
    Values gradient(128, 0.003);
    gradient[0] = gradient[64] = 1;
    model.backward({gradient});
    Values sums = read_alone(model, 0, "grad/sum", 128, SW_F32, model.stream);
    EXPECT_EQ(std::erase(sums, 2), 2);
    EXPECT_TRUE(close(sums, Values(126, 0.003), 0.05));
    model.step();
  });
}

TEST_P(Compression, WeightsFollowTheMastersWithErrorsThatDoNotAddUp) {
  with_each_codec(4, [](const Rank& rank, sw_comm* comm, sw_codec codec) {
    for (const int level : offloads()) {
      SmallModel model(rank, 2, {{"w", random_values(1, 333)}}, {sgd(0.01)});
      model.options.compress = codec;
      offload(model, level);
      model.create(comm);
      const double top = codec == SW_CODEC_INT8 ? 127 : 7;
      Values seen = model.weights(0);
      // The same gradient would have the same error in every step.
      for (int step = 0; step < (on_host() ? 30 : 4); ++step) {
        model.backward({random_values(2, 333)});
        model.step();
        const Values at_once = read_alone(model, 0, "master", 333, SW_F32, model.stream);
        const Values master = model.tensor(0, "master");
        const double bound = largest(master - seen) / top / 2;
        seen = model.weights(0);
        EXPECT_GT(largest(master - seen), 0);
        EXPECT_LT(largest(master - seen), bound + 2e-7);
        EXPECT_LT(bound, 0.012 / top / 2);
        EXPECT_TRUE(same(at_once, master));
      }
      EXPECT_TRUE(is_alike_on_all_ranks(seen, rank, comm));
    }
  });
}

TEST_P(Compression, WritesToWeightsThatLagReplaceOnlyTheirOwnMasters) {
  with_each_codec(2, [](const Rank& rank, sw_comm* comm, sw_codec codec) {
    for (const int bits : {32, 8}) {
      for (const sw_dtype dtype : {SW_F32, SW_BF16}) {
        SmallModel model(rank, 1, {{"w", random_values(1, 200, dtype), {}, dtype}}, {sgd(0.5)});
        model.options.compress = codec;
        model.options.state_bits = bits;
        model.create(comm);
        model.backward({random_values(2, 200, dtype)});
        model.step();
        Values master = model.tensor(0, "master");
        Values weights = model.read(0);
        master[3] = master[190] = weights[3] = weights[190] = 5;
        model.write(0, weights);
        EXPECT_TRUE(same(read_alone(model, 0, "master", 200, SW_F32, model.stream), master));
        model.backward({Values(200)});
        model.step();
        EXPECT_TRUE(same(model.tensor(0, "master"), master));
        EXPECT_EQ(model.read(0)[190], 5);
      }
    }
  });
}

TEST_P(Compression, StageThreeGathersInEightBitsForPassesAndExactlyForScopes) {
  with_each_codec(3, [](const Rank& rank, sw_comm* comm, sw_codec codec) {
    SmallModel model(rank, 3,
                     {{"w", random_values(1, 333), {9, 37}}, {"bias", random_values(2, 9)}},
                     {sgd(0.1)});
    model.params[1].unit = 0;
    model.options.compress = codec;
    model.create(comm);
    for (int step = 0; step < 2; ++step) {
      const Values master = model.tensor(0, "master");
      const Values seen = model.weights(0);
      EXPECT_TRUE(close(seen, ReferenceCodec(SW_CODEC_INT8).round_trip(master), 1e-6));
      EXPECT_TRUE(same(model.weights(1), random_values(2, 9)));
      EXPECT_TRUE(same(read_alone(model, 0, "weights/pass", 333, SW_F32, model.stream), seen));
      sw::check(sw_engine_gather_begin(model, 0, step, model.stream));
      EXPECT_TRUE(same(model.read(0), master));
      sw::check(sw_engine_gather_end(model, model.stream));
      model.backward({random_values(2, 333)});
      model.step();
    }
    model.acquire(0, SW_FORWARD);
    model.write(0, Values(333));
    model.release(0, SW_FORWARD);
    model.backward({Values(333)});
    sw_status status = sw_engine_step(model, nullptr, model.stream);
    if (status == SW_OK) status = sw_engine_wait(model, nullptr);
    EXPECT_TRUE(fails(status, SW_ERROR_ORDER, {"was written to"}));
  });
}

// With an epsilon of 0, Adam would make NaN of the zeros that fill the last block. The first
// parameter has no gradient in the second step, and its earlier difference must not be sent again.
TEST_P(Compression, AnUpdateEncodesNeitherPaddingNorStaleDifferences) {
  with_each_codec(2, [](const Rank& rank, sw_comm* comm, sw_codec codec) {
    for (const int stage : {2, 3}) {
      for (const int bits : {32, 8}) {
        sw_optimizer optimizer = adamw(0.01, 0);
        optimizer.eps = 0;
        SmallModel model(rank, stage,
                         {{"a", Values(70, 1), {7, 10}}, {"b", Values(70, 1), {7, 10}}},
                         {optimizer});
        model.options.compress = codec;
        model.options.state_bits = bits;
        model.create(comm);
        model.backward({Values(70, 1), Values(70, 1)});
        model.step();
        model.add(1, Values(70, 1));
        sw::check(model.try_end());
        model.step();
        EXPECT_TRUE(close(model.weights(0), Values(70, 0.99), 1e-6));
        EXPECT_TRUE(close(model.weights(1), Values(70, 0.98), 1e-6));
      }
    }
  });
}

// The value is in each slice in turn, so it stays on its machine, or crosses.
TEST_P(Compression, InfAndNanSkipTheStepEverywhere) {
  with_each_codec(2, [](const Rank& rank, sw_comm* comm, sw_codec codec) {
    for (const int stage : {0, 2, 3}) {
      SmallModel model(rank, stage, {{"w", random_values(1, 128), {2, 64}}}, {adamw(0.1, 0)});
      model.options.compress = codec;
      offload(model, 1);
      model.create(comm);
      model.backward({random_values(2, 128)});
      model.step();
      const Values before = join({model.weights(0), model.tensor(0, "master")});
      for (const size_t place : {5, 100}) {
        for (const double bad : {-HUGE_VAL, std::nan("")}) {
          Values gradient = random_values(3, 128);
          if (rank.rank == 1) gradient[place] = bad;
          model.backward({gradient});
          EXPECT_TRUE(model.step().skipped);
        }
      }
      EXPECT_TRUE(same(join({model.weights(0), model.tensor(0, "master")}), before));
    }
  });
}

Values train_briefly(const Rank& rank, sw_comm* comm, int stage, sw_codec codec,
                     int shard_ranks = 0) {
  SmallModel model(rank, stage, {{"w", random_values(1, 700), {7, 100}}}, {adamw(0.01, 0)});
  model.options.compress = codec;
  model.options.shard_ranks = shard_ranks;
  model.create(comm);
  for (int step = 0; step < 3; ++step) {
    rank.pause();
    model.backward({model.weights(0) + random_values(10 * step + rank.rank, 700)});
    model.step();
  }
  return join({model.weights(0), model.tensor(0, "master")});
}

// Of the shard groups only the second is on two machines.
TEST_P(Compression, ARunRepeatsBitForBitAndReplicasStayAlike) {
  Job job = on_two_machines(device(), 4);
  if (!job.machines.empty()) job.machines = {0, 0, 0, 1};
  job.held_back = 1;
  run_connected(job, [](const Rank& rank, sw_comm* comm) {
    for (const int stage : {0, 2, 3}) {
      const int shard_ranks = stage == 0 ? 0 : 2;
      const Values first = train_briefly(rank, comm, stage, SW_CODEC_INT4, shard_ranks);
      EXPECT_TRUE(same(train_briefly(rank, comm, stage, SW_CODEC_INT4, shard_ranks), first));
      EXPECT_TRUE(is_alike_on_all_ranks(first, rank, comm));
      EXPECT_TRUE(close(first, train_briefly(rank, comm, stage, SW_CODEC_NONE, shard_ranks), 0.03));
    }
  });
}

TEST_P(Compression, ChangesNothingOnOneMachine) {
  if (test_machines() > 0) GTEST_SKIP() << "the ranks are on several machines";
  run_connected({device(), 2}, [](const Rank& rank, sw_comm* comm) {
    for (const int stage : {0, 2, 3}) {
      EXPECT_TRUE(same(train_briefly(rank, comm, stage, SW_CODEC_INT4),
                       train_briefly(rank, comm, stage, SW_CODEC_NONE)));
    }
    SmallModel model(rank, 2, {{"w", {1}}});
    model.options.compress = SW_CODEC_SQUARE_ROOT;
    EXPECT_TRUE(fails(model.try_create(comm), SW_ERROR_ARGUMENT, {"int8 or int4"}));
  });
}

}  // namespace
}  // namespace shardwise::test
