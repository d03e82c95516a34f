// What does not fit, blobs, ordinary weights, and paths.
#include "tests/checkpoint/support.hpp"

namespace shardwise::test {
namespace {

using Loading = EngineTest;
RUN_ON_EACH_DEVICE(Loading);

constexpr sw_load_options kLenient = loading(0, 0);
constexpr sw_load_options kWeightsOnly = loading(1, 1);

TEST_P(Loading, ListsWhatDoesNotFitAndTakesTheRestOnlyIfAsked) {
  const Scratch scratch;
  at_each_stage(2, [&](const Rank& rank, sw_comm* comm, int stage) {
    SmallModel from(rank, 1, {{"same", {1}}, {"old", {2}}, {"turned", Values(6, 3), {2, 3}}},
                    {adamw(0.25, 0)});
    SmallModel to(rank, stage, {{"turned", Values(6), {3, 2}}, {"new", {5}}, {"same", {6}}},
                  {adamw(1, 0)});
    from.create(comm);
    to.create(comm);
    from.backward({{1}});
    from.step();
    sw::check(save(from, scratch));

    const std::string differences =
        "another shape or type: \"turned\" (F32[2, 3] there, F32[3, 2] here)\nextra: "
        "\"old\"\nmissing: \"new\"";
    const auto state = [&] {
      return join({to.weights(0), to.weights(1), to.weights(2), to.tensor(2, "step")});
    };
    EXPECT_TRUE(fails(load(to, scratch), SW_ERROR_ARGUMENT, {differences}));
    EXPECT_TRUE(same(state(), {0, 0, 0, 0, 0, 0, 5, 6, 0}));
    sw_bytes* left_out = nullptr;
    sw::check(load(to, scratch, kLenient, &left_out));
    EXPECT_EQ(sw::view(sw::Bytes(left_out).get()), differences);
    EXPECT_TRUE(same(state(), {0, 0, 0, 0, 0, 0, 5, 0.75, 1}));
  });
}

TEST_P(Loading, TakesOnlyWeightsIntoAnotherOptimizerOrForInference) {
  const Scratch scratch;
  save_one_step(scratch, 3, {1, 2}, 0.25);
  at_each_stage(2, [&](const Rank& rank, sw_comm* comm, int stage) {
    SmallModel model(rank, stage, {{"w", {0, 0}, {}, SW_BF16}}, {sgd(1, 0, 0.5)});
    model.create(comm);
    model.backward({{4, 8}});
    model.step();
    const auto state = [&] {
      return join({model.weights(0), model.tensor(0, "moment1"), model.tensor(0, "step")});
    };
    EXPECT_TRUE(fails(load(model, scratch), SW_ERROR_ARGUMENT,
                      {"\"w\" (moment1, moment2 there; moment1 here)",
                       "another group: \"w\" (AdamW", "has SGD"}));
    sw::check(load(model, scratch, kWeightsOnly));
    EXPECT_TRUE(same(state(), {0.75, 1.75, 4, 8, 1}));
    sw::check(load(model, scratch, kLenient));
    EXPECT_TRUE(same(state(), {0.75, 1.75, 0, 0, 0}));

    SmallModel serving(rank, stage == 0 ? 0 : 3, {{"w", {0, 0}, {}, SW_F16}});
    serving.options.inference = 1;
    serving.create(comm);
    sw::check(load(serving, scratch / ""));
    EXPECT_TRUE(same(serving.weights(0), {0.75, 1.75}));
  });
}

TEST_P(Loading, MatchesGroupsByTheirParametersAndNoticesNewTies) {
  const Scratch scratch;
  run_connected({device()}, [&](const Rank& rank, sw_comm* comm) {
    const auto model_of = [&](size_t group_of_a, size_t group_of_b,
                              const std::vector<sw_optimizer>& groups) {
      return std::make_unique<SmallModel>(
          rank, 2,
          std::vector<SmallParam>{{"a", {1}, {}, SW_F32, group_of_a},
                                  {"b", {9}, {}, SW_F32, group_of_b}},
          groups);
    };
    const auto saved = model_of(0, 1, {sgd(1), sgd(0.5)});
    const auto swapped = model_of(1, 0, {sgd(7), sgd(7)});
    const auto merged = model_of(0, 0, {sgd(7)});
    const auto tied = model_of(0, 0, {sgd(7)});
    tied->params[1].tied_to = "a";
    tied->params[1].data = nullptr;
    for (const auto* model : {&saved, &swapped, &merged, &tied}) (*model)->create(comm);
    sw::check(save(*saved, scratch));
    sw::check(load(*swapped, scratch));
    swapped->backward({{1}, {1}});
    swapped->step();
    EXPECT_TRUE(same(join({swapped->weights(0), swapped->weights(1)}), {0, 8.5}));
    EXPECT_TRUE(
        fails(load(*merged, scratch), SW_ERROR_ARGUMENT, {"another group: \"b\"", "lr 0.5"}));
    EXPECT_TRUE(
        fails(load(*tied, scratch), SW_ERROR_ARGUMENT, {"different there: \"b\" and \"a\""}));
  });
}

TEST_P(Loading, TakesParametersFromTensorsOfOtherNames) {
  const Scratch scratch;
  put(scratch / "model.safetensors",
      safetensors(R"({"a":{"dtype":"F32","shape":[1],"data_offsets":[0,4]},
                      "gamma":{"dtype":"F32","shape":[1],"data_offsets":[4,8]}})",
                  as_text(encode(SW_F32, {1, 2}))));
  at_each_stage(2, [&](const Rank& rank, sw_comm* comm, int stage) {
    SmallModel model(rank, stage, {{"a", {0}}, {"b", {0}}, {"copy", {0}}});
    model.create(comm);
    const auto load_with = [&](const std::vector<sw_rename>& renames, const char* skip = "none") {
      sw_load_options options = SW_LOAD_OPTIONS_INIT;
      options.renames = renames.data();
      options.rename_count = renames.size();
      options.skip = &skip;
      options.skip_count = 1;
      return load(model, scratch, options);
    };
    EXPECT_TRUE(fails(load_with({{"b", "a"}, {"b", "gamma"}}), SW_ERROR_ARGUMENT, {"\"b\" twice"}));
    EXPECT_TRUE(fails(load_with({{"b", "a"}, {"copy", "none"}}), SW_ERROR_ARGUMENT,
                      {"extra: \"gamma\"\nmissing: \"copy\""}));
    sw::check(load_with({{"a", "gamma"}, {"b", "a"}, {"copy", "a"}}));
    EXPECT_TRUE(same(join({model.weights(0), model.weights(1), model.weights(2)}), {2, 1, 1}));
    sw::check(load_with({{"a", "gamma"}, {"b", "gamma"}, {"copy", "gamma"}}, "a"));
    EXPECT_TRUE(same(join({model.weights(0), model.weights(1), model.weights(2)}), {2, 2, 2}));
  });
}

TEST_P(Loading, TakesOrdinaryWeightsFromAFileOrAnIndex) {
  const Scratch scratch;
  const Values values = random_values(1, 300, SW_BF16);
  // The data is not aligned, and a tied weight has only its second name.
  put(scratch / "a.safetensors",
      safetensors(R"({"mask":{"dtype":"BOOL","shape":[3],"data_offsets":[0,3]},
                      "head":{"dtype":"BF16","shape":[3,100],"data_offsets":[3,603]}})",
                  std::string("\1\0\1", 3) + as_text(encode(SW_BF16, values))));
  put(scratch / "b.safetensors",
      safetensors(R"({"bias":{"dtype":"F32","shape":[1],"data_offsets":[0,4]}})",
                  as_text(encode(SW_F32, {1 + 0x1p-20}))));
  put(scratch / "model.safetensors.index.json",
      "\xEF\xBB\xBF{\"weight_map\":\r\n{\"mask\":\"a.safetensors\",\"head\":\"a.safetensors\","
      "\"bias\":\"b.safetensors\"}}\r\n");
  at_each_stage(3, [&](const Rank& rank, sw_comm* comm, int stage) {
    SmallModel model(rank, stage,
                     {{"embedding", Values(300), {3, 100}},
                      {"head", Values(300), {3, 100}},
                      {"bias", {0}, {}, SW_F16},
                      {"mask", Values(3), {}, SW_U8}},
                     {adamw(1, 0)});
    model.params[1].tied_to = "embedding";
    model.params[1].data = nullptr;
    model.params[3].role = SW_FROZEN;
    model.create(comm);
    EXPECT_TRUE(
        fails(load(model, scratch / "a.safetensors"), SW_ERROR_ARGUMENT, {"missing: \"bias\""}));
    sw::check(load(model, scratch / "b.safetensors", kLenient));
    EXPECT_TRUE(same(join({model.weights(2), model.tensor(2, "master")}), {1, 1 + 0x1p-20}));
    sw::check(load(model, scratch / (stage % 2 == 0 ? "" : "model.safetensors.index.json")));
    EXPECT_TRUE(same(model.weights(0), values));
    EXPECT_TRUE(same(model.weights(3), {1, 0, 1}));
  });
}

TEST_P(Loading, IsAnErrorIfNothingFits) {
  const Scratch scratch;
  save_one_step(scratch, 1, {1});
  run_connected({device()}, [&](const Rank& rank, sw_comm* comm) {
    SmallModel model(rank, 2, {{"module.w", {5}}}, {adamw(1, 0)});
    model.create(comm);
    EXPECT_TRUE(fails(load(model, scratch, kLenient), SW_ERROR_ARGUMENT, {"nothing", "module.w"}));
  });
}

TEST_P(Loading, KeepsTheGradientsOfAnEngineThatSavesOrOnlyTriesALoad) {
  const Scratch scratch;
  at_each_stage(2, [&](const Rank& rank, sw_comm* comm, int stage) {
    SmallModel model(rank, stage, {{"w", {5}}});
    model.create(comm);
    model.backward({{2}});
    sw::check(save(model, scratch));
    sw_load_options options = SW_LOAD_OPTIONS_INIT;
    options.dry_run = 1;
    sw::check(load(model, scratch, options));
    model.step();
    EXPECT_TRUE(same(model.weights(0), {3}));
    sw::check(load(model, scratch));
    EXPECT_TRUE(same(model.weights(0), {5}));
  });
}

TEST(Blobs, OfAnySavedRankAreReadWithoutRanks) {
  const Scratch scratch;
  run_connected({SW_DEVICE_HOST, 3}, [&](const Rank& rank, sw_comm* comm) {
    SmallModel model(rank, 2, {{"w", {0}}});
    model.create(comm);
    std::string own(300'000 * rank.rank, static_cast<char>('a' + rank.rank));
    std::string shared = "of rank " + std::to_string(rank.rank);
    std::vector<sw_blob> blobs = {{"../\"rng\"", own.data(), own.size(), 1, 0},
                                  {"plan", shared.data(), shared.size(), 0, 0},
                                  {"plan", nullptr, 0, 0, 0}};
    sw_save_options options = SW_SAVE_OPTIONS_INIT;
    options.blobs = blobs.data();
    options.blob_count = blobs.size();
    options.background = 1;
    EXPECT_TRUE(fails(save(model, scratch, options), SW_ERROR_ARGUMENT, {"two blobs", "plan"}));
    options.blob_count = 2;
    sw::check(save(model, scratch, options));
    // The save has its own copy, and destroying the engine waits for it.
    std::fill(own.begin(), own.end(), '!');
  });
  EXPECT_EQ(blob_of(scratch, "plan"), "of rank 0");
  EXPECT_EQ(blob_of(scratch, "../\"rng\"", 0), "");
  EXPECT_TRUE(blob_of(scratch, "../\"rng\"", 2) == std::string(600'000, 'c'));
  EXPECT_EQ(blob_of(scratch, "../\"rng\"", 3), std::nullopt);
  EXPECT_EQ(blob_of(scratch, "plan", 0), std::nullopt);
}

TEST(Folders, ThatTheRanksDoNotShareAreNoticed) {
  const Scratch scratch;
  save_one_step(scratch / "0" / "old", 1, {1});
  save_one_step(scratch / "1" / "old", 1, {2});
  fs::create_directories(scratch / "1" / "new");
  put(scratch / "file", "mine");
  for (const char* rank : {"0", "1"})
    sw::check(consolidate(scratch / rank / "old", scratch / rank / "weights"));
  run_connected({}, [&](const Rank& rank, sw_comm* comm) {
    fs::current_path(scratch / std::to_string(rank.rank));
    SmallModel model(rank, 2, {{"w", {0}}}, {adamw(1, 0)});
    model.create(comm);
    EXPECT_TRUE(fails(save(model, "new"), SW_ERROR_FILE, {"rank 1", "must share"}));
    for (const char* path : {"s3://bucket/x", "gs:/bucket", "~/x", "$HOME/x"}) {
      EXPECT_TRUE(fails(save(model, path), SW_ERROR_ARGUMENT, {path, "./"}));
    }
    EXPECT_TRUE(fails(load(model, "old"), SW_ERROR_ARGUMENT, {"must share"}));
    EXPECT_TRUE(fails(load(model, "weights"), SW_ERROR_ARGUMENT, {"must share"}));
    EXPECT_TRUE(fails(load(model, "new"), SW_ERROR_FILE, {"not a checkpoint"}));
    EXPECT_TRUE(fails(save(model, "../file"), SW_ERROR_FILE, {"File exists"}));
    EXPECT_TRUE(fails(save(model, rank.pick({"new", ""})), SW_ERROR_ARGUMENT, {"rank 1", "empty"}));
    EXPECT_TRUE(same(model.weights(0), {0}));
    model.add(0, {1});
    EXPECT_TRUE(fails(save(model, scratch), SW_ERROR_ORDER, {"sw_engine_backward_end"}));
  });
  EXPECT_TRUE(files_in(scratch / "0" / "new").empty());
}

}  // namespace
}  // namespace shardwise::test
