// Several engines in one checkpoint.
#include "tests/checkpoint/support.hpp"

namespace shardwise::test {
namespace {

using SeveralEngines = EngineTest;
RUN_ON_EACH_DEVICE(SeveralEngines);

// Returns the options with one more engine, to which they point.
template <class Options>
Options with(Options options, sw_engine* const& other) {
  options.other_engines = &other;
  options.other_engine_count = 1;
  return options;
}

Values loss_scale(const SmallModel& model) {
  const float* scale = nullptr;
  sw::check(sw_engine_loss_scale(model, &scale));
  return decode(SW_F32, model.stream.read(scale, sizeof *scale));
}

// Saves "a" at {0, 1} with a momentum of {1, 1}, and "b" at {4, 5, 6} with a rate of 0.5.
void save_two(const fs::path& path, sw_device device) {
  run_connected({device, 3}, [&](const Rank& rank, sw_comm* comm) {
    SmallModel first(rank, 3, {{"a", {1, 2}}}, {sgd(1, 0, 0.5)});
    SmallModel second(rank, 1, {{"b", {5, 6, 7}}}, {sgd(0.5)});
    first.create(comm);
    second.create(comm);
    first.backward({{1, 1}});
    first.step();
    second.backward({{2, 2, 2}});
    second.step();
    sw_save_options options = keeping(1);
    options.background = 1;
    sw::check(save(first, path / "old", with(options, second)));
    sw::check(save(first, path / "new", with(options, second)));
    sw::check(sw_checkpoint_wait(first, 60));
  });
}

TEST_P(SeveralEngines, AreSavedAsOneAndResumeInEitherOrderOnOtherRanks) {
  const Scratch scratch;
  save_two(scratch, device());
  EXPECT_EQ(files_in(scratch), std::vector{scratch / "new"});
  EXPECT_EQ(files_in(scratch / "new").size(), 4);
  sw::check(verify(scratch / "new"));
  at_each_stage(2, [&](const Rank& rank, sw_comm* comm, int stage) {
    SmallModel a(rank, stage, {{"a", {9, 9}}}, {sgd(7, 0, 0.9)});
    SmallModel b(rank, 3 - stage, {{"b", {9, 9, 9}}}, {sgd(7)});
    a.create(comm);
    b.create(comm);
    sw::check(load(b, scratch / "new", with(loading(1, 0), a)));
    a.backward({{1, 1}});
    a.step();
    b.backward({{2, 2, 2}});
    b.step();
    EXPECT_TRUE(same(join({a.weights(0), b.weights(0)}), {-1.5, -0.5, 3, 4, 5}));
  });
}

TEST_P(SeveralEngines, LoadIntoOneAndChangeNothingIfAnyDoesNotFit) {
  const Scratch scratch;
  save_two(scratch, device());
  run_connected({device()}, [&](const Rank& rank, sw_comm* comm) {
    SmallModel both(rank, 2, {{"b", {9, 9, 9}}, {"a", {9, 9}}});
    SmallModel more(rank, 2, {{"c", {9}}});
    both.create(comm);
    more.create(comm);
    EXPECT_TRUE(fails(load(both, scratch / "new", with(loading(1, 1), more)), SW_ERROR_ARGUMENT,
                      {"missing: \"c\""}));
    EXPECT_TRUE(same(both.weights(1), {9, 9}));
    sw::check(load(both, scratch / "new", loading(1, 1)));
    EXPECT_TRUE(same(join({both.weights(0), both.weights(1)}), {4, 5, 6, 0, 1}));
  });
}

TEST_P(SeveralEngines, EachKeepTheirOwnLossScale) {
  const Scratch scratch;
  run_connected({device()}, [&](const Rank& rank, sw_comm* comm) {
    const auto scaled = [&](const char* name, double scale) {
      const sw_scaler scaler{sizeof scaler, scale, 2, 0.5, 2000};
      auto model = std::make_unique<SmallModel>(rank, 2, std::vector<SmallParam>{{name, {1}}});
      model->options.scaler = &scaler;
      model->create(comm);
      return model;
    };
    sw::check(save(*scaled("a", 4), scratch, with(keeping(0), *scaled("b", 32))));
    const auto a = scaled("a", 1024);
    const auto b = scaled("b", 1024);
    sw::check(load(*b, scratch, with(loading(1, 0), *a)));
    EXPECT_TRUE(same(join({loss_scale(*a), loss_scale(*b)}), {4, 32}));
  });
}

// An engine of SGD with a momentum of 0.5, whose loss scale doubles after two good steps.
class ScaledModel : public SmallModel {
 public:
  // So many that two ranks each have a part.
  static constexpr size_t kCount = 130;

  // `size` is its rate, its first loss scale, and the distance between its first weights.
  ScaledModel(const Rank& rank, sw_comm* comm, const char* name, double size, sw_codec compress)
      : SmallModel(rank, 2, {{name, ramp(0, size)}}, {sgd(size, 0, 0.5)}) {
    const sw_scaler scaler{sizeof scaler, size, 2, 0.5, 2};
    options.scaler = &scaler;
    options.compress = compress;
    create(comm);
  }

  static Values ramp(double first, double distance) {
    Values values(kCount);
    for (size_t i = 0; i < kCount; ++i) values[i] = first + distance * static_cast<double>(i);
    return values;
  }

  // Every unscaled gradient is 1.
  void train() const {
    backward({Values(kCount, loss_scale(*this)[0])});
    step();
  }
};

// This test has written the release's sample, with that folder in SAMPLE_FOLDER.
TEST(SeveralCompressedEngines, ResumeFromWhatIsSavedNowAndFromTheSampleOfRelease11) {
  const Scratch scratch;
  const char* kept = std::getenv("SAMPLE_FOLDER");
  const fs::path saved = kept != nullptr ? fs::path(kept) : scratch / "saved";
  run_connected(on_two_machines(SW_DEVICE_HOST, 2), [&](const Rank& rank, sw_comm* comm) {
    const ScaledModel a(rank, comm, "a", 4, SW_CODEC_INT4);
    const ScaledModel b(rank, comm, "b", 32, SW_CODEC_INT8);
    a.train();
    b.train();
    sw::check(save(a, saved, with(keeping(0), b)));
  });

  const fs::path released = fs::path(RELEASED_CHECKPOINT).parent_path() / "1.1/compressed-engines";
  for (const fs::path& folder : {saved, released}) {
    sw::check(verify(folder));
    EXPECT_NE(contents(folder / kManifest).find("weights.sent"), std::string::npos);
    run_connected(on_two_machines(SW_DEVICE_HOST, 4), [&](const Rank& rank, sw_comm* comm) {
      const ScaledModel a(rank, comm, "a", 1024, SW_CODEC_INT4);
      const ScaledModel b(rank, comm, "b", 1024, SW_CODEC_NONE);
      sw::check(load(a, folder, with(loading(1, 0), b)));
      EXPECT_TRUE(close(a.weights(0), ScaledModel::ramp(-4, 4), 1e-6));
      a.train();
      b.train();
      // The two steps have moved each weight by 1 and by 1.5 times the rate.
      EXPECT_TRUE(close(a.weights(0), ScaledModel::ramp(-2.5 * 4, 4), 1e-6));
      EXPECT_TRUE(close(b.weights(0), ScaledModel::ramp(-2.5 * 32, 32), 1e-6));
      EXPECT_TRUE(same(join({loss_scale(a), loss_scale(b)}), {8, 64}));
    });
  }
}

TEST_P(SeveralEngines, AreRefusedIfTheyShareANameOrDifferBetweenRanks) {
  const Scratch scratch;
  run_connected({device()}, [&](const Rank& rank, sw_comm* comm) {
    SmallModel a(rank, 2, {{"a", {1}}});
    SmallModel b(rank, 2, {{"b", {2}}});
    a.create(comm);
    b.create(comm);
    const auto refused = [&](sw_engine* of_rank_0, sw_engine* of_rank_1, const char* words) {
      sw_engine* other = rank.rank == 0 ? of_rank_0 : of_rank_1;
      return fails(save(a, scratch, with(keeping(0), other)), SW_ERROR_ARGUMENT, {words});
    };
    EXPECT_TRUE(refused(a, a, "two parameters or buffers are named \"a\""));
    EXPECT_TRUE(refused(b, a, "different engines"));
    EXPECT_TRUE(refused(b, nullptr, "other_engines[0]"));
  });
  EXPECT_TRUE(files_in(scratch).empty());
}

}  // namespace
}  // namespace shardwise::test
