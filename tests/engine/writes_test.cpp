// The caller's writes to weights and shards either count or are reported.
#include "api/handles.hpp"
#include "tests/checkpoint/support.hpp"

namespace shardwise::test {
namespace {

constexpr size_t kCount = 1000;

class Writes : public EngineTest {
 protected:
  static std::vector<SmallParam> two_params(sw_dtype dtype) {
    return {{"a", Values(kCount, 4), {}, dtype}, {"b", Values(kCount, 4), {}, dtype}};
  }
  static Values with(size_t index, double value) {
    Values values(kCount, 4);
    values[index] = value;
    return values;
  }
  static sw_status try_step(const SmallModel& model) {
    model.backward({Values(kCount, 1), Values(kCount, 1)});
    const sw_status status = sw_engine_step(model, nullptr, model.stream);
    return status != SW_OK ? status : sw_engine_wait(model, nullptr);
  }
  static sw_status try_get(const SmallModel& model, size_t param) {
    std::vector<float> values(kCount);
    return sw_engine_get_tensor(model, param, "master", values.data(), kCount * sizeof(float), 0,
                                model.stream);
  }
};
RUN_ON_EACH_DEVICE(Writes);

TEST_P(Writes, ThatDifferAmongTheRanksAreAnErrorOfTheStep) {
  // One element in another rank's shard, two that change places, and two that cancel in a sum.
  const std::vector<std::array<Values, 3>> cases = {{with(0, 4), with(0, 4), with(0, -4)},
                                                    {with(999, 5), with(999, 4), with(999, 4)},
                                                    {with(2, 1), with(6, 1), with(6, 1)},
                                                    {with(0, 5), with(0, 4.5), with(0, 5.5)}};
  run_connected({device(), 3}, [&](const Rank& rank, sw_comm* comm) {
    for (const int stage : {0, 1, 2}) {
      for (size_t i = 0; i < cases.size(); ++i) {
        SmallModel model(rank, stage, two_params(i % 2 == 0 ? SW_F32 : SW_BF16));
        model.create(comm);
        model.write(1, cases[i].at(rank.rank));
        EXPECT_TRUE(fails(try_step(model), SW_ERROR_ORDER, {"different values", "\"b\""}))
            << "stage " << stage << ", case " << i;
      }
    }
  });
}

TEST_P(Writes, ToAGradientsShardBeforeClippingAreAnError) {
  run_connected({device()}, [&](const Rank& rank, sw_comm* comm) {
    for (const int stage : {1, 3}) {
      for (const int level : offloads()) {
        for (const bool is_after_norm : {false, true}) {
          SmallModel model(rank, stage, two_params(SW_F32));
          offload(model, level);
          model.create(comm);
          model.backward({Values(kCount, 1), Values(kCount, 1)});
          if (is_after_norm) sw::check(sw_engine_norm(model, nullptr, model.stream));
          const Shard shard(model, 1, "grad");
          sw::check(sw_engine_wait(model, nullptr));
          if (rank.rank == 1) shard.write(Values(shard.read(model.stream).size(), 9), model.stream);
          if (!is_after_norm) sw::check(sw_engine_norm(model, nullptr, model.stream));
          sw_status status = sw_engine_update(model, nullptr, model.stream);
          if (status == SW_OK) status = sw_engine_wait(model, nullptr);
          EXPECT_TRUE(
              fails(status, SW_ERROR_ORDER, {"gradient of parameter \"b\"", "out of turn"}));
        }
      }
    }
  });
}

TEST_P(Writes, InAnInferenceEnginesPassAreAnErrorOnTheRankThatMadeThem) {
  run_connected({device()}, [&](const Rank& rank, sw_comm* comm) {
    SmallModel model(rank, 3, two_params(SW_F32));
    model.options.inference = 1;
    model.options.trusts_writes = 1;
    model.create(comm);
    int errors = 0;
    for (size_t turn = 0; turn < 18; ++turn) {  // Where NCCL gathers, no rank may stop early.
      model.acquire(turn % 2, SW_FORWARD);
      if (turn == 1 && rank.rank == 1) model.write(1, with(7, 0));
      const sw_status status = sw_engine_release(model, turn % 2, SW_FORWARD, model.stream);
      if (status == SW_OK) continue;
      EXPECT_TRUE(fails(status, SW_ERROR_ORDER, {"\"b\"", "gathered for reading"}));
      ++errors;
    }
    EXPECT_EQ(errors, rank.rank);
    sw::check(sw_engine_wait(model, nullptr));
    sw::check(
        sw_barrier(comm, nullptr));  // A test's rank ends with _exit, which waits for no reader.
    sw::check(sw_comm_wait(comm));
  });
}

TEST_P(Writes, ThatDifferAreReportedToALoopThatNeverWaits) {
  run_connected({device()}, [&](const Rank& rank, sw_comm* comm) {
    SmallModel model(rank, 2, two_params(SW_F32));
    model.create(comm);
    model.write(0, with(0, rank.rank));
    sw_status status = SW_OK;
    for (int step = 0; step < 8 && status == SW_OK; ++step) {
      model.backward({Values(kCount, 1)});
      status = sw_engine_step(model, nullptr, model.stream);
    }
    EXPECT_TRUE(fails(status, SW_ERROR_ORDER, {"different values", "\"a\""}));
    sw::check(sw_engine_skip(model, model.stream));
    EXPECT_EQ(try_step(model), SW_OK) << "it is reported once";
  });
}

TEST_P(Writes, ThatDifferAreNotExportedUntilRankZerosAreAdopted) {
  const Scratch scratch;
  run_connected({device()}, [&](const Rank& rank, sw_comm* comm) {
    // Under mpirun each rank has made a folder of its own.
    const fs::path folder = comm->text_from(0, scratch, "the folder");
    for (const sw_role role : {SW_TRAINED, SW_FROZEN_WITH_MASTER}) {
      SmallModel model(rank, 2, two_params(SW_BF16));
      model.params[1].role = role;
      model.create(comm);
      model.write(1, Values(kCount, 1 + rank.rank));
      const std::string path = folder / std::to_string(role);
      EXPECT_EQ(try_get(model, 0), SW_OK);
      EXPECT_TRUE(fails(try_get(model, 1), SW_ERROR_ORDER, {"different values", "\"b\""}));
      EXPECT_TRUE(fails(sw_checkpoint_save(model, path.c_str(), nullptr, model.stream),
                        SW_ERROR_ORDER, {"different values", "\"b\""}));

      sw::check(sw_engine_gather_begin(model, SW_ALL_UNITS, 1, model.stream));
      sw::check(sw_engine_gather_end(model, model.stream));
      EXPECT_TRUE(same(model.tensor(1, "master"), Values(kCount, 1)));
      EXPECT_EQ(sw_checkpoint_save(model, path.c_str(), nullptr, model.stream), SW_OK);
    }
  });
}

TEST_P(Writes, ThatDifferAreNotExportedAfterClippingEither) {
  run_connected({device()}, [&](const Rank& rank, sw_comm* comm) {
    for (const sw_dtype dtype : {SW_F32, SW_BF16}) {
      SmallModel model(rank, 2, two_params(dtype));
      model.create(comm);
      model.write(0, with(0, rank.rank));
      model.backward({});
      sw::check(sw_engine_norm(model, nullptr, model.stream));
      sw::check(sw_engine_clip(model, nullptr, model.stream));
      EXPECT_TRUE(fails(try_get(model, 0), SW_ERROR_ORDER, {"different values", "\"a\""}));
    }
  });
}

TEST_P(Writes, ToGatheredWeightsAreAnErrorWhicheverRankMakesThem) {
  run_connected({device()}, [&](const Rank& rank, sw_comm* comm) {
    for (const int writer : {0, 1}) {
      SmallModel model(rank, 3, two_params(SW_BF16));
      model.create(comm);
      model.acquire(1, SW_FORWARD);
      if (rank.rank == writer) model.write(1, with(0, 1));
      model.release(1, SW_FORWARD);
      EXPECT_TRUE(fails(try_step(model), SW_ERROR_ORDER, {"\"b\"", "lost"}));
      sw::check(sw_engine_skip(model, model.stream));

      sw::check(sw_engine_gather_begin(model, 0, 0, model.stream));
      if (rank.rank == writer) model.write(0, with(0, 1));
      EXPECT_TRUE(fails(sw_engine_gather_end(model, model.stream), SW_ERROR_ORDER, {"\"a\""}));
      EXPECT_EQ(try_step(model), SW_OK);
    }
  });
}

TEST_P(Writes, ToAShardOutOfTurnAreAnError) {
  run_connected({device()}, [&](const Rank& rank, sw_comm* comm) {
    for (const int stage : {0, 1, 2, 3}) {
      for (const char* name : {"master", "weights"}) {
        SmallModel model(rank, stage, two_params(SW_BF16));
        model.create(comm);
        const Shard shard(model, 0, name);
        EXPECT_EQ(try_step(model), SW_OK);
        if (rank.rank == 1) shard.write(Values(shard.count, 9), model.stream);
        model.stream.sync();
        EXPECT_TRUE(fails(try_step(model), SW_ERROR_ORDER, {"\"a\""})) << stage << name;
      }
    }
  });
}

TEST_P(Writes, ToShardsThatDifferAmongReplicasAreAnError) {
  run_connected({device()}, [&](const Rank& rank, sw_comm* comm) {
    for (const int stage : {2, 3}) {
      SmallModel model(rank, stage, two_params(SW_F32));
      model.options.shard_ranks = 1;
      model.create(comm);
      model.backward({});
      sw::check(sw_engine_norm(model, nullptr, model.stream));
      sw::check(sw_engine_clip(model, nullptr, model.stream));
      Shard(model, 0, "master").write(with(0, rank.rank), model.stream);
      sw_status status = sw_engine_update(model, nullptr, model.stream);
      if (status == SW_OK) status = try_step(model);
      EXPECT_TRUE(fails(status, SW_ERROR_ORDER, {"different values", "\"a\""})) << stage;
    }
  });
}

TEST_P(Writes, BeforeTheFirstMasterShardIsLentCount) {
  run_connected({device()}, [&](const Rank& rank, sw_comm* comm) {
    SmallModel model(rank, 2, two_params(SW_BF16));
    model.create(comm);
    model.write(0, Values(kCount, 1));
    model.backward({Values(kCount, 0.5)});
    sw::check(sw_engine_norm(model, nullptr, model.stream));
    sw::check(sw_engine_clip(model, nullptr, model.stream));
    const Shard lent(model, 1, "master");
    sw::check(sw_engine_update(model, nullptr, model.stream));
    EXPECT_TRUE(same(model.tensor(0, "master"), Values(kCount, 0.5)));
  });
}

TEST_P(Writes, ToTheCallersTensorsCountWithWriteBack) {
  run_connected({device()}, [&](const Rank& rank, sw_comm* comm) {
    for (const sw_dtype dtype : {SW_F32, SW_BF16}) {
      const Array own(rank.device, dtype, Values(kCount, 4));
      const Array other(rank.device, dtype, Values(kCount, 4));
      SmallModel model(rank, 2, two_params(dtype));
      model.params[0].data = own.data();
      model.params[1].data = other.data();
      model.options.write_back = 1;
      model.create(comm);
      model.stream.write(own.data(), encode(dtype, Values(kCount, 2)));
      EXPECT_EQ(try_step(model), SW_OK);
      EXPECT_TRUE(same(model.read(0), Values(kCount, 1)));
      model.stream.write(own.data(), encode(dtype, Values(kCount, 8)));
      model.stream.sync();
      EXPECT_TRUE(same(model.tensor(0, "master"), Values(kCount, 8)));

      model.write(1, with(0, 1));
      EXPECT_TRUE(fails(try_step(model), SW_ERROR_ORDER, {"\"b\"", "write_back"}));
    }
  });
}

}  // namespace
}  // namespace shardwise::test
