// Checkpoints that move between numbers of ranks, stages and devices.
#include "tests/checkpoint/support.hpp"

namespace shardwise::test {
namespace {

using Resharding = EngineTest;
RUN_ON_EACH_DEVICE(Resharding);

// A model with one of everything. `variant` changes its start and all that a load must not mind.
class Everything {
 public:
  Everything(const Rank& rank, sw_comm* comm, int stage, int variant)
      : model(rank, stage,
              {{"wide \"é\"/0", random_values(variant, 700, SW_BF16), {7, 100}, SW_BF16},
               {"own", random_values(variant + 1, 131), {}, SW_F32, 1},
               {"momentum", random_values(variant + 2, 65), {}, SW_F32, 2},
               {"frozen", Values(200, variant % 100), {}, SW_U8},
               {"buffer", {0}, {}, SW_I64},
               {"tied", Values(700), {7, 100}, SW_BF16},
               {"empty", {}, {0, 8}}},
              {adamw(0.01, 0.1), SW_EXTERNAL_INIT, sgd(0.1, 0, 0.9, 0.5)}),
        rank_(rank),
        buffer_(rank.device, SW_I64, {0x1p24 + variant}) {
    model.params[3].role = SW_FROZEN;
    model.params[4].role = SW_BUFFER;
    model.params[4].data = buffer_.data();
    model.params[5].tied_to = model.params[0].name;
    model.params[5].data = nullptr;
    const sw_scaler scaler = {sizeof scaler, 4, 2, 0.5, 2};
    model.options.scaler = &scaler;
    model.options.bucket_bytes = variant % 2 == 0 ? 1 : 1 << 20;
    model.options.shard_ranks = stage > 0 && rank.size == 4 && variant % 2 == 0 ? 2 : 0;
    model.options.move_params_to_cpu = variant % 3 == 0;
    model.create(comm);
    sw::check(sw_engine_add_state(model, "sum"));
  }

  // Returns the loss scale. The step counts come to differ, and the learning rate changes.
  double step(bool rests) const {
    std::vector<Values> gradients = {model.weights(5), model.weights(1), model.weights(2)};
    for (Values& gradient : gradients) gradient[rank_.rank] += 1;
    gradients.resize(rests ? 2 : 3);
    model.backward(gradients);
    sw::check(sw_engine_norm(model, nullptr, model.stream));
    sw::check(sw_engine_clip(model, nullptr, model.stream));
    sw_step_report report = SW_STEP_REPORT_INIT;
    sw::check(sw_engine_wait(model, &report));
    const Shard sum(model, 1, "sum");
    Values values = sum.read(model.stream);
    const Values gradient = Shard(model, 1, "grad").read(model.stream);
    for (size_t i = 0; i < values.size(); ++i) values[i] += gradient[i];
    sum.write(values, model.stream);
    Shard(model, 1, "master").write(values, model.stream);
    sw::check(sw_engine_update(model, nullptr, model.stream));
    const sw_optimizer faster = adamw(0.1 / 3, 0.1);
    if (rests) sw::check(sw_engine_set_optimizer(model, 0, &faster));
    return report.loss_scale;
  }

  Values state() const {
    std::vector<Values> all = {model.weights(5), model.weights(1), model.weights(3),
                               buffer_.read(model.stream)};
    const std::vector<std::pair<size_t, const char*>> tensors = {
        {0, "master"}, {0, "moment1"}, {0, "moment2"}, {0, "step"},
        {1, "sum"},    {2, "master"},  {2, "moment1"}, {2, "step"}};
    for (const auto& [param, name] : tensors) all.push_back(model.tensor(param, name));
    const float* scale = nullptr;
    sw::check(sw_engine_loss_scale(model, &scale));
    all.push_back(decode(SW_F32, model.stream.read(scale, sizeof *scale)));
    return join(all);
  }

  SmallModel model;

 private:
  const Rank& rank_;
  Array buffer_;
};

TEST_P(Resharding, ResumingOnTheSameRanksContinuesBitForBit) {
  const Scratch scratch;
  at_each_stage(2, [&](const Rank& rank, sw_comm* comm, int stage) {
    const Everything first(rank, comm, stage, 1);
    first.step(true);
    sw_save_options options = SW_SAVE_OPTIONS_INIT;
    options.background = stage % 2;
    sw::check(save(first.model, scratch, options));
    const Values scales = {first.step(false), first.step(false)};
    sw::check(sw_checkpoint_wait(first.model, INFINITY));

    const Everything second(rank, comm, stage, 3);
    sw::check(load(second.model, scratch));
    EXPECT_EQ((Values{second.step(false), second.step(false)}), scales);
    EXPECT_TRUE(same(second.state(), first.state()));
  });
}

// The state is fetched through the engine, so it owes nothing to the checkpoint.
void save_at_each_stage(const fs::path& parent, sw_device device, int ranks) {
  run_connected({device, ranks}, [&](const Rank& rank, sw_comm* comm) {
    for (const int stage : {0, 1, 2, 3}) {
      const Everything job(rank, comm, stage, 10 * ranks + stage);
      for (const bool rests : {false, true, false}) job.step(rests);
      const std::string state = as_text(encode(SW_F64, job.state()));
      const fs::path path =
          parent / (std::to_string(ranks) + " ranks, stage " + std::to_string(stage));
      sw::check(save(job.model, path));
      if (rank.rank == 0) put(path / "expected", state);
    }
  });
}

void load_each_at_each_stage(const fs::path& parent, sw_device device, int ranks) {
  run_connected({device, ranks}, [&](const Rank& rank, sw_comm* comm) {
    for (const int stage : {0, 1, 2, 3}) {
      const Everything job(rank, comm, stage, 100 + stage);
      for (const fs::path& path : files_in(parent)) {
        sw::check(load(job.model, path));
        EXPECT_TRUE(as_text(encode(SW_F64, job.state())) == contents(path / "expected"))
            << path << " at stage " << stage;
      }
    }
  });
}

TEST(HostResharding, RestoresTheSameStateBetweenAllSizesAndStages) {
  const Scratch scratch;
  for (int ranks = 1; ranks <= 5; ++ranks) save_at_each_stage(scratch, SW_DEVICE_HOST, ranks);
  ASSERT_EQ(files_in(scratch).size(), 20);
  for (int ranks = 1; ranks <= 5; ++ranks) load_each_at_each_stage(scratch, SW_DEVICE_HOST, ranks);
}

TEST_P(Resharding, RestoresTheSameStateBetweenTheHostAndThisDevice) {
  const Scratch scratch;
  save_at_each_stage(scratch, device(), 4);
  save_at_each_stage(scratch, SW_DEVICE_HOST, 3);
  load_each_at_each_stage(scratch, device(), 2);
  load_each_at_each_stage(scratch, SW_DEVICE_HOST, 5);
}

// The values are those of PyTorch after the same three steps in one process.
TEST_P(Resharding, ContinuesAsOneProcessWould) {
  const Scratch scratch;
  const sw_scaler scaler = {sizeof scaler, 1, 2, 0.5, 3};
  run_connected({device(), 2}, [&](const Rank& rank, sw_comm* comm) {
    SmallModel model(rank, 2, {{"w", {1, 2, 3, 4, 5}}}, {adamw(0.1, 0)});
    model.options.scaler = &scaler;
    model.create(comm);
    for (const Values& gradient : {Values{1, 2, 3, 4, 5}, Values{5, 4, 3, 2, 1}}) {
      model.backward({gradient});
      model.step();
    }
    sw::check(save(model, scratch));
  });
  for (const int ranks : {1, 3, on_host() ? 8 : 5}) {
    run_connected({device(), ranks}, [&](const Rank& rank, sw_comm* comm) {
      SmallModel model(rank, ranks % 4, {{"w", Values(5)}}, {adamw(7, 1)});
      const sw_scaler other = {sizeof other, 64, 2, 0.5, 3};
      model.options.scaler = &other;
      model.create(comm);
      sw::check(load(model, scratch));
      model.backward({{1, -1, 1, -1, 1}});
      EXPECT_EQ(model.step().loss_scale, 2);
      EXPECT_TRUE(
          close(model.weights(0), {0.736282, 1.744621, 2.710099, 3.750416, 4.746478}, 1e-6));
    });
  }
}

TEST_P(Resharding, KeepsAModelSmallerThanTheJob) {
  const Scratch scratch;
  run_staggered({device(), 4}, [&](const Rank& rank, sw_comm* comm) {
    SmallModel model(rank, 3, {{"scalar", {1}}, {"pair", {1, 1}}, {"empty", {}, {0, 8}}},
                     {sgd(0.5)});
    model.params[0].ndim = 0;
    model.create(comm);
    for (const bool is_kept : {true, false}) {
      model.backward({{1}, {1, 1}, {}});
      model.step();
      sw::check(is_kept ? save(model, scratch) : load(model, scratch));
    }
    EXPECT_TRUE(same(join({model.weights(0), model.weights(1)}), {0.5, 0.5, 0.5}));
  });
  sw::check(consolidate(scratch, scratch / "whole"));
  const nlohmann::json header = TensorFile(scratch / "whole").header;
  EXPECT_EQ(header["scalar"]["shape"].dump() + header["pair"]["shape"].dump() +
                header["empty"]["shape"].dump(),
            "[][2][0,8]");
}

TEST_P(Resharding, CutsTensorsOfManyChunksAnywhere) {
  const Scratch scratch;
  const Values values = random_values(1, 1'200'001);
  save_one_step(scratch / "a", 3, values);
  run_connected({device(), 2}, [&](const Rank& rank, sw_comm* comm) {
    SmallModel model(rank, 3, {{"w", Values(values.size())}}, {adamw(1, 0)});
    model.params[0].data = nullptr;
    model.create(comm);
    sw::check(load(model, scratch / "a"));
    sw::check(save(model, scratch / "b"));
  });
  sw::check(consolidate(scratch / "b", scratch / "whole"));
  EXPECT_TRUE(same(TensorFile(scratch / "whole").values("w"), values));
}

}  // namespace
}  // namespace shardwise::test
