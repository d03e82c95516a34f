// Shards, whole tensors and local state.
#include "tests/engine/small_model.hpp"

namespace shardwise::test {
namespace {

using State = EngineTest;
RUN_ON_EACH_DEVICE(State);

sw_status set_tensor(const SmallModel& model, size_t param, const char* name, const Bytes& values,
                     int root) {
  return sw_engine_set_tensor(model, param, name, values.data(), values.size(), root, model.stream);
}

Bytes export_state(const SmallModel& model) {
  size_t bytes = 0;
  sw::check(sw_engine_local_bytes(model, &bytes));
  Bytes state(bytes);
  sw::check(sw_engine_export(model, state.data(), bytes, model.stream));
  return state;
}

sw_status import_state(const SmallModel& model, const Bytes& state) {
  return sw_engine_import(model, state.data(), state.size(), model.stream);
}

TEST_P(State, IsShardedInsideGroupsAndReplicatedAcrossThem) {
  run_connected({device(), 4}, [](const Rank& rank, sw_comm* comm) {
    for (const int stage : {1, 2, 3}) {
      const Values values = random_values(1, 500);
      SmallModel model(rank, stage, {{"w", values}}, {adamw(1, 0)});
      model.options.shard_ranks = 2;
      model.create(comm);
      const Shard shard(model, 0, "master");
      const size_t first = rank.pick({0, 256, 0, 256});
      EXPECT_EQ(shard.first, first);
      EXPECT_TRUE(
          same(shard.read(model.stream),
               {values.begin() + first, values.begin() + std::min<size_t>(first + 256, 500)}));
      EXPECT_EQ(model.memory().optimizer, 2 * 256 * 4);
    }
  });
}

// The values are those of PyTorch after the same three steps in one process.
TEST_P(State, MovesToAnotherEngineTensorByTensor) {
  at_each_stage(3, [](const Rank& rank, sw_comm* comm, int stage) {
    SmallModel from(rank, stage, {{"w", {1, 2, 3, 4, 5}}}, {adamw(0.1, 0)});
    SmallModel to(rank, 3 - stage, {{"other", Values(61)}, {"w", Values(5)}}, {adamw(0.1, 0)});
    offload(to, stage % 3);
    from.create(comm);
    to.create(comm);
    for (const Values& gradient : {Values{1, 2, 3, 4, 5}, Values{5, 4, 3, 2, 1}}) {
      from.backward({gradient});
      from.step();
    }
    for (const std::string name : {"master", "moment1", "moment2", "step"}) {
      Bytes values(rank.rank != 2 ? 0 : name == "step" ? 8 : 20);
      sw::check(
          sw_engine_get_tensor(from, 0, name.c_str(), values.data(), values.size(), 2, nullptr));
      sw::check(set_tensor(to, 1, name.c_str(), values, 2));
    }
    to.add(1, {1, -1, 1, -1, 1});
    to.backward({});
    to.step();
    EXPECT_TRUE(close(to.weights(1), {0.736282, 1.744621, 2.710099, 3.750416, 4.746478}, 1e-6));
  });
}

TEST_P(State, PassesThroughTheEngineInPieces) {
  run_connected({device()}, [](const Rank& rank, sw_comm* comm) {
    constexpr size_t kCount = 600'001;
    SmallModel model(rank, 3, {{"w", Values(kCount), {}, SW_BF16}});
    model.params[0].data = nullptr;
    model.create(comm);
    const Values values = random_values(2, kCount);
    const Array on_device(device(), SW_F32, values, 1);
    sw::check(
        sw_engine_set_tensor(model, 0, "master", on_device.data(), on_device.size(), 1, nullptr));
    EXPECT_TRUE(same(model.tensor(0, "master"), values));
    EXPECT_TRUE(
        same(whole_tensor(model, rank, 0, "weights", kCount, SW_BF16), round_to(SW_BF16, values)));
  });
}

TEST_P(State, TellsEveryRankOfABadRequestAndStaysUsable) {
  run_connected({device()}, [](const Rank& rank, sw_comm* comm) {
    SmallModel model(rank, 3, {{"w", {1, 2}}}, {sgd(1, 0, 0.9)});
    model.create(comm);
    const auto refused = [&](const char* name, size_t bytes, int root,
                             const std::vector<std::string>& words) {
      return fails(set_tensor(model, 0, name, Bytes(bytes), root), SW_ERROR_ARGUMENT, words);
    };
    EXPECT_TRUE(refused("master", 4, 1, {"rank 1", "8 bytes", "\"w\""}));
    EXPECT_TRUE(refused("moment2", 8, 0, {"no tensor named \"moment2\"", "moment1"}));
    EXPECT_TRUE(
        fails(set_tensor(model, 0, "step", encode(SW_I64, {-1}), 0), SW_ERROR_ARGUMENT, {"-1"}));
    EXPECT_TRUE(refused("master", 8, 2, {"root 2"}));
    EXPECT_TRUE(
        fails(set_tensor(model, 0, "grad", Bytes(8), 0), SW_ERROR_ORDER, {"sw_engine_clip"}));
    EXPECT_TRUE(fails(sw_engine_add_state(model, "moment1"), SW_ERROR_ARGUMENT, {"already"}));
    EXPECT_TRUE(fails(sw_engine_add_state(model, "own"), SW_ERROR_ARGUMENT, {"SW_EXTERNAL"}));
    EXPECT_TRUE(same(model.weights(0), {1, 2}));
  });
}

// The first step of Adafactor, on a 2 x 2 matrix whose root mean square is 1.
Values adafactor(Values w, const Values& g) {
  const auto squares = [&](size_t i, size_t j) { return g[i] * g[i] + g[j] * g[j]; };
  Values update;
  for (size_t i = 0; i < 4; ++i) {
    update.push_back(
        g[i] / std::sqrt(squares(i, i ^ 1) * squares(i, i ^ 2) / (squares(0, 1) + squares(2, 3))));
  }
  for (size_t i = 0; i < 4; ++i) w[i] -= 0.1 * update[i] / std::max(1.0, p_norm(update, 2) / 2);
  return w;
}

TEST_P(State, GivesWholeTensorsToAnOptimizerThatNeedsThem) {
  at_each_stage(2, [](const Rank& rank, sw_comm* comm, int stage) {
    SmallModel model(rank, stage, {{"w", Values(4, 1), {2, 2}}, {"fused", {0}, {}, SW_F32, 1}},
                     {SW_EXTERNAL_INIT, sgd(1)});
    model.create(comm);
    model.backward({{1, 2, 3, -4}, {5}});
    EXPECT_TRUE(fails(sw_engine_step(model, nullptr, nullptr), SW_ERROR_ORDER, {"sw_engine_clip"}));
    sw::check(sw_engine_norm(model, nullptr, model.stream));
    sw::check(sw_engine_clip(model, nullptr, model.stream));
    const Values stepped = adafactor(model.tensor(0, "master"), model.tensor(0, "grad"));
    sw::check(set_tensor(model, 0, "master", encode(SW_F32, stepped), 1));
    const sw_clipping again = clipping(1);
    EXPECT_TRUE(fails(sw_engine_update(model, &again, nullptr), SW_ERROR_ARGUMENT, {"already"}));
    sw::check(sw_engine_update(model, nullptr, model.stream));
    EXPECT_TRUE(close(join({model.weights(0), model.weights(1)}),
                      {0.9225, 0.8905, 0.8961, 1.0980, -5}, 2e-5));
  });
}

TEST_P(State, ChangedAfterClippingReachesEveryRankEvenIfTheParameterRests) {
  at_each_stage(2, [](const Rank& rank, sw_comm* comm, int stage) {
    SmallModel model(rank, stage, {{"w", Values(128)}});
    model.create(comm);
    for (const bool skips : {false, true}) {
      model.backward({});
      sw::check(sw_engine_norm(model, nullptr, model.stream));
      sw::check(sw_engine_clip(model, nullptr, model.stream));
      const Shard master(model, 0, "master");
      master.write(Values(master.count, skips ? 8 : 7), model.stream);
      sw::check(skips ? sw_engine_skip(model, model.stream)
                      : sw_engine_update(model, nullptr, model.stream));
      EXPECT_TRUE(same(model.weights(0), Values(128, skips ? 8 : 7)));
    }
  });
}

class Job {
 public:
  Job(const Rank& rank, sw_comm* comm, int stage, double start)
      : model(rank, stage,
              {{"w", Values(150, start), {}, SW_BF16},
               {"own", Values(70, start), {}, SW_F32, 1},
               {"frozen", Values(130, start), {}, SW_U8},
               {"buffer", {0}}},
              {adamw(0.01, 0.1), SW_EXTERNAL_INIT}),
        buffer_(rank.device, SW_F32, {0}) {
    model.params[2].role = SW_FROZEN;
    model.params[3].role = SW_BUFFER;
    model.params[3].data = buffer_.data();
    const sw_scaler scaler = {sizeof scaler, 4, 2, 0.5, 2};
    model.options.scaler = &scaler;
    model.options.move_params_to_cpu = stage % 2;
    model.create(comm);
    sw::check(sw_engine_add_state(model, "sum"));
    buffer_.write({start + rank.rank});
  }

  // Returns all that can be seen afterwards.
  Values step() const {
    model.backward({model.weights(0), model.weights(1)});
    sw::check(sw_engine_norm(model, nullptr, model.stream));
    sw::check(sw_engine_clip(model, nullptr, model.stream));
    sw_step_report report = SW_STEP_REPORT_INIT;
    sw::check(sw_engine_wait(model, &report));
    const Shard sum(model, 1, "sum");
    Values values = sum.read(model.stream);
    for (double& value : values) value += report.norm;
    sum.write(values, model.stream);
    Shard(model, 1, "master").write(values, model.stream);
    sw::check(sw_engine_update(model, nullptr, model.stream));
    return join({model.tensor(0, "master"),
                 model.weights(1),
                 model.weights(2),
                 model.tensor(1, "sum"),
                 model.tensor(0, "step"),
                 buffer_.read(),
                 {report.loss_scale}});
  }

  SmallModel model;

 private:
  Array buffer_;
};

TEST_P(State, ExportedByEachRankContinuesBitForBit) {
  at_each_stage(2, [](const Rank& rank, sw_comm* comm, int stage) {
    const Job first(rank, comm, stage, 1);
    const sw_optimizer faster = adamw(0.05, 0.1);
    sw::check(sw_engine_set_optimizer(first.model, 0, &faster));
    first.step();
    const Bytes state = export_state(first.model);
    const Values expected = first.step();

    const Job second(rank, comm, stage, 5);
    for (const Job* job : {&first, &second}) {
      sw::check(import_state(job->model, state));
      EXPECT_TRUE(same(job->step(), expected));
    }
  });
}

TEST_P(State, ThatDoesNotFitIsRefusedAndChangesNothing) {
  run_connected({device()}, [](const Rank& rank, sw_comm* comm) {
    SmallModel model(rank, 3, {{"w", {1, 2}}});
    SmallModel other(rank, 3, {{"v", {1, 2}}});
    model.create(comm);
    other.create(comm);
    const Bytes old = export_state(model);
    sw::check(set_tensor(model, 0, "master", encode(SW_F32, {0, 1}), 0));
    const Bytes own = export_state(model);
    Bytes damaged = own;
    damaged.end()[-20] ^= std::byte{1};
    const auto refused = [&](const Bytes& of_rank_1, const std::vector<std::string>& words) {
      return fails(import_state(model, rank.pick({own, of_rank_1})), SW_ERROR_ARGUMENT, words);
    };
    EXPECT_TRUE(refused(export_state(other), {"rank 1", "\"v\"", "\"w\""}));
    EXPECT_TRUE(refused({own.begin(), own.end() - 1}, {"rank 1", "bytes"}));
    EXPECT_TRUE(refused(Bytes(3), {"rank 1", "does not fit"}));
    EXPECT_TRUE(refused(damaged, {"rank 1", "damaged"}));
    EXPECT_TRUE(refused(old, {"different moments"}));
    EXPECT_TRUE(same(model.weights(0), {0, 1}));
  });
}

TEST_P(State, OfOtherShardsIsRefused) {
  run_connected({device()}, [](const Rank& rank, sw_comm* comm) {
    const std::vector<SmallParam> params = {{"a", Values(256, 1)}, {"b", Values(256, 2)}};
    SmallModel in_two_buckets(rank, 2, params);
    SmallModel in_one_bucket(rank, 2, params);
    in_one_bucket.options.bucket_bytes = 1 << 20;
    in_one_bucket.params[1].unit = 0;
    in_two_buckets.create(comm);
    in_one_bucket.create(comm);
    EXPECT_TRUE(fails(import_state(in_one_bucket, export_state(in_two_buckets)), SW_ERROR_ARGUMENT,
                      {"does not fit", "other shards"}));
  });
}

}  // namespace
}  // namespace shardwise::test
