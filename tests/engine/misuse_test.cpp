#include <csignal>

#include "tests/engine/small_model.hpp"

namespace shardwise::test {
namespace {

using EngineMisuse = EngineTest;
RUN_ON_EACH_DEVICE(EngineMisuse);

struct Mistake {
  std::vector<std::string> words;
  std::function<void(SmallModel&)> make;
};

// Only rank 1 makes each mistake, and both must hear of it.
void expect_refusals(sw_device device, sw_status status, const std::vector<Mistake>& mistakes) {
  run_connected({device, 2}, [&](const Rank& rank, sw_comm* comm) {
    for (const Mistake& mistake : mistakes) {
      SmallModel model(rank, 2, {{"a", {1}}, {"w", Values(6), {2, 3}}});
      if (rank.rank == 1) mistake.make(model);
      EXPECT_TRUE(fails(model.try_create(comm), status, mistake.words)) << mistake.words[0];
      EXPECT_NE(std::string(sw_last_error()).find("rank 1"), std::string::npos);
    }
  });
}

TEST_P(EngineMisuse, NamesTheFirstDifferenceBetweenRanks) {
  static constexpr std::array<int64_t, 2> kTransposed = {3, 2};
  static const sw_optimizer slower = sgd(0.5);
  expect_refusals(device(), SW_ERROR_MISMATCH,
                  {{{"\"w\"", "[3, 2]", "[2, 3]"},
                    [](SmallModel& m) { m.params[1].shape = kTransposed.data(); }},
                   {{"\"w\"", "bf16"}, [](SmallModel& m) { m.params[1].dtype = SW_BF16; }},
                   {{"\"b\"", "\"a\""}, [](SmallModel& m) { m.params[0].name = "b"; }},
                   {{"nothing more", "\"w\""}, [](SmallModel& m) { m.params.pop_back(); }},
                   {{"stage 1", "stage 2"}, [](SmallModel& m) { m.options.stage = 1; }},
                   {{"bucket_bytes"}, [](SmallModel& m) { m.options.bucket_bytes = 2; }},
                   {{"unit 0", "unit 1"}, [](SmallModel& m) { m.params[1].unit = 0; }},
                   {{"frozen"}, [](SmallModel& m) { m.params[1].role = SW_FROZEN; }},
                   {{"lr 0.5"}, [](SmallModel& m) { m.options.groups = &slower; }}});
}

TEST_P(EngineMisuse, TellsEveryRankOfOneRanksBadArgument) {
  static constexpr std::array<int64_t, 2> kNegative = {2, -3};
  static constexpr std::array<int64_t, 2> kHuge = {INT64_MAX, 4};
  static const sw_optimizer backwards = sgd(-1);
  expect_refusals(device(), SW_ERROR_ARGUMENT,
                  {{{"named \"a\""}, [](SmallModel& m) { m.params[1].name = "a"; }},
                   {{"params[1]", "no name"}, [](SmallModel& m) { m.params[1].name = nullptr; }},
                   {{"\"w\"", "i32"}, [](SmallModel& m) { m.params[1].dtype = SW_I32; }},
                   {{"\"w\"", "-3"}, [](SmallModel& m) { m.params[1].shape = kNegative.data(); }},
                   {{"\"w\"", "limit"}, [](SmallModel& m) { m.params[1].shape = kHuge.data(); }},
                   {{"\"w\"", "group is 1"}, [](SmallModel& m) { m.params[1].group = 1; }},
                   {{"ndim"}, [](SmallModel& m) { m.params[1].ndim = -1; }},
                   {{"at least one"}, [](SmallModel& m) { m.params.clear(); }},
                   {{"stage"}, [](SmallModel& m) { m.options.stage = 4; }},
                   {{"norm"}, [](SmallModel& m) { m.options.norm_type = 0; }},
                   {{"group 0", "lr"}, [](SmallModel& m) { m.options.groups = &backwards; }},
                   {{"struct_size"}, [](SmallModel& m) { m.options.struct_size = 8; }},
                   {{"write_back", "\"a\""}, [](SmallModel& m) {
                      m.options.write_back = 1;
                      m.params[0].data = nullptr;
                    }}});
}

TEST_P(EngineMisuse, RefusesWhatMakesNoSenseWithTheReason) {
  static constexpr std::array<size_t, 2> kOrder = {0, 1};
  static constexpr std::array<size_t, 2> kRepeated = {1, 1};
  static constexpr sw_scaler kShrinking = {sizeof(sw_scaler), 1, 0.5, 0.5, 1};
  expect_refusals(
      device(), SW_ERROR_ARGUMENT,
      {{{"divide the 2 ranks"}, [](SmallModel& m) { m.options.shard_ranks = 3; }},
       {{"stage 0 shards nothing"},
        [](SmallModel& m) { m.options.stage = 0, m.options.shard_ranks = 2; }},
       {{"needs move_params_to_cpu"}, [](SmallModel& m) { m.options.move_grads_to_cpu = 1; }},
       {{"gathers nothing"}, [](SmallModel& m) { m.options.reshard_after_forward = 0; }},
       {{"whole weights"}, [](SmallModel& m) { m.options.stage = 3, m.options.write_back = 1; }},
       {{"its units"},
        [](SmallModel& m) { m.options.stage = 3, m.options.grad_order = kOrder.data(); }},
       {{"once", "stray 1"}, [](SmallModel& m) { m.options.grad_order = kRepeated.data(); }},
       {{"stage 0 or 3"}, [](SmallModel& m) { m.options.inference = 1; }},
       {{"no gradients"},
        [](SmallModel& m) { m.options.stage = 3, m.options.inference = m.options.strict = 1; }},
       {{"wire_dtype"}, [](SmallModel& m) { m.options.wire_dtype = SW_U8; }},
       {{"scaler", "growth"}, [](SmallModel& m) { m.options.scaler = &kShrinking; }},
       {{"\"w\"", "units"}, [](SmallModel& m) { m.params[1].unit = SIZE_MAX; }},
       {{"\"a\"", "no earlier"}, [](SmallModel& m) { m.params[0].tied_to = "w"; }},
       {{"f32[2, 3]", "f32[1]"},
        [](SmallModel& m) { m.params[1].tied_to = "a", m.params[1].data = nullptr; }},
       {{"\"w\"", "its data"}, [](SmallModel& m) { m.params[1].tied_to = "a"; }},
       {{"UTF-8"}, [](SmallModel& m) { m.params[1].name = "caf\xE9"; }},
       {{"\"a\" is a buffer"},
        [](SmallModel& m) { m.params[0].role = SW_BUFFER, m.params[0].data = nullptr; }}});
}

TEST_P(EngineMisuse, NamesTheExpectedCallAndStaysUsable) {
  at_each_stage(2, [](const Rank& rank, sw_comm* comm, int stage) {
    SmallModel model(rank, stage, {{"w", {0}}});
    model.create(comm);
    const auto expects = [](sw_status status, const char* call) {
      return fails(status, SW_ERROR_ORDER, {call});
    };
    sw_step_report report = SW_STEP_REPORT_INIT;
    EXPECT_TRUE(expects(sw_engine_wait(model, &report), "sw_engine_step"));
    EXPECT_TRUE(expects(sw_engine_step(model, nullptr, nullptr), "sw_engine_backward_end"));
    model.add(0, {2});
    sw::check(sw_engine_grad_ready(model, 0, model.stream));
    void* buffer = nullptr;
    EXPECT_TRUE(expects(sw_engine_grad_buffer(model, 0, &buffer, nullptr, nullptr), "\"w\""));
    EXPECT_TRUE(expects(sw_engine_grad_ready(model, 0, nullptr), "declared ready"));
    EXPECT_TRUE(expects(sw_engine_norm(model, nullptr, nullptr), "sw_engine_backward_end"));
    EXPECT_TRUE(expects(sw_engine_backward_end(model, nullptr), "sw_engine_release"));
    EXPECT_TRUE(expects(sw_engine_set_sync(model, 0), "sw_engine_backward_end"));
    model.backward({});
    EXPECT_TRUE(expects(sw_engine_release(model, 0, SW_FORWARD, nullptr), "sw_engine_acquire"));
    EXPECT_TRUE(expects(sw_engine_gather_end(model, nullptr), "sw_engine_gather_begin"));
    EXPECT_TRUE(expects(sw_engine_clip(model, nullptr, nullptr), "sw_engine_norm"));
    model.acquire(0, SW_FORWARD);
    EXPECT_TRUE(expects(sw_engine_step(model, nullptr, nullptr), "sw_engine_release"));
    EXPECT_TRUE(expects(sw_engine_gather_begin(model, 0, 0, nullptr), "sw_engine_release"));
    model.release(0, SW_FORWARD);
    sw::check(sw_engine_gather_begin(model, 0, 0, nullptr));
    EXPECT_TRUE(expects(sw_engine_step(model, nullptr, nullptr), "sw_engine_gather_end"));
    EXPECT_TRUE(expects(sw_engine_acquire(model, 0, SW_FORWARD, nullptr, nullptr, nullptr),
                        "sw_engine_gather_end"));
    sw::check(sw_engine_gather_end(model, nullptr));
    sw::check(sw_engine_set_sync(model, 0));
    model.backward({});
    EXPECT_TRUE(expects(sw_engine_step(model, nullptr, nullptr), "sw_engine_set_sync"));
    sw::check(sw_engine_set_sync(model, 1));
    sw::check(sw_engine_backward_end(model, nullptr));
    if (stage == 3) {
      EXPECT_TRUE(expects(sw_engine_weights(model, 0, &buffer), "sw_engine_acquire"));
      EXPECT_TRUE(expects(sw_engine_grad_ready(model, 0, nullptr), "sw_engine_acquire"));
    }
    EXPECT_TRUE(expects(sw_engine_update(model, nullptr, nullptr), "sw_engine_norm"));
    sw::check(sw_engine_norm(model, nullptr, nullptr));
    EXPECT_TRUE(expects(sw_engine_backward_end(model, nullptr), "sw_engine_update"));
    EXPECT_TRUE(fails(sw_engine_grad_ready(model, 1, nullptr), SW_ERROR_ARGUMENT, {"parameter 1"}));
    for (const sw_optimizer& other : {adamw(1, 0), sgd(1, 0, 0.9)}) {
      EXPECT_TRUE(fails(sw_engine_set_optimizer(model, 0, &other), SW_ERROR_ARGUMENT, {"fixed"}));
    }
    sw::check(sw_engine_update(model, nullptr, model.stream));
    EXPECT_TRUE(same(model.weights(0), {-2}));
  });
}

// The first error of a step, which the call that met it or the wait after it returns.
sw_status finish_step(const SmallModel& model) {
  sw_status status = sw_engine_backward_end(model, nullptr);
  if (status == SW_OK) status = sw_engine_step(model, nullptr, nullptr);
  return status != SW_OK ? status : sw_engine_wait(model, nullptr);
}

TEST_P(EngineMisuse, NamesARankThatDiesDuringAStep) {
  for (const int stage : {0, 2, 3}) {
    run_connected({device(), 3, kNobody, 1, 1e6}, [&](const Rank& rank, sw_comm* comm) {
      SmallModel model(rank, stage, {{"w", {0}}});
      model.create(comm);
      sw::check(sw_barrier(comm, nullptr));
      sw::check(sw_comm_wait(comm));
      if (rank.rank == 1) raise(SIGKILL);
      EXPECT_TRUE(fails(finish_step(model), SW_ERROR_PEER, {"rank 1 died"}));
      EXPECT_TRUE(fails(sw_engine_skip(model, model.stream), SW_ERROR_PEER, {"rank 1 died"}));
    });
  }
}

TEST_P(EngineMisuse, NoticesRanksWithDifferentSettings) {
  run_connected({device()}, [](const Rank& rank, sw_comm* comm) {
    for (const int stage : {0, 2}) {
      SmallModel model(rank, stage, {{"w", {0}}});
      model.create(comm);
      const sw_optimizer optimizer = sgd(rank.pick({0.5, 0.25}));
      sw::check(sw_engine_set_optimizer(model, 0, &optimizer));
      EXPECT_TRUE(fails(finish_step(model), SW_ERROR_MISMATCH, {"lr 0.5", "lr 0.25"}));
    }
  });
}

TEST(HostEngineMisuse, NoticesRanksWithDifferentNumbersOfPasses) {
  run_connected({}, [](const Rank& rank, sw_comm* comm) {
    for (const int stage : {0, 2, 3}) {
      SmallModel model(rank, stage, {{"w", {0}}});
      model.create(comm);
      model.backward({{1}});
      sw_status status = SW_OK;
      if (rank.rank == 0) status = sw_engine_step(model, nullptr, nullptr);
      if (rank.rank == 1)
        status = sw_engine_acquire(model, 0, SW_FORWARD, nullptr, nullptr, nullptr);
      if (rank.rank == 1 && status == SW_OK) status = sw_engine_backward_end(model, nullptr);
      if (status == SW_OK) status = sw_engine_wait(model, nullptr);
      EXPECT_TRUE(
          fails(status, SW_ERROR_MISMATCH,
                {"rank 0 called sw_engine_step", "rank 1", stage == 3 ? "unit 0" : "bucket 0"}));
    }
  });
}

}  // namespace
}  // namespace shardwise::test
