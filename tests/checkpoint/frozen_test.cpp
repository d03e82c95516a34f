// Checkpoints that leave out the frozen weights.
#include "tests/checkpoint/support.hpp"

namespace shardwise::test {
namespace {

using SkippingFrozen = EngineTest;
RUN_ON_EACH_DEVICE(SkippingFrozen);

constexpr size_t kBaseCount = 5000;

// A frozen base, and a trained adapter that has two names.
class Adapted : public SmallModel {
 public:
  Adapted(const Rank& rank, sw_comm* comm, int stage, const Values& base, sw_dtype dtype = SW_F32,
          const char* base_name = "base")
      : SmallModel(rank, stage,
                   {{base_name, base, {}, dtype}, {"adapter", {1, 2}}, {"alias", {1, 2}}},
                   {adamw(0.25, 0)}) {
    params[0].role = SW_FROZEN;
    params[2].tied_to = "adapter";
    params[2].data = nullptr;
    create(comm);
  }

  uint64_t checksum() const {
    uint64_t value = 0;
    sw::check(sw_checkpoint_frozen_checksum(*this, &value, stream));
    return value;
  }
};

sw_status save_without_frozen(const SmallModel& model, const fs::path& path) {
  sw_save_options options = SW_SAVE_OPTIONS_INIT;
  options.skip_frozen = 1;
  return save(model, path, options);
}

void save_one_adapter_step(const fs::path& path, const Values& base) {
  run_connected({SW_DEVICE_HOST, 3}, [&](const Rank& rank, sw_comm* comm) {
    const Adapted model(rank, comm, 3, base);
    model.add(1, {1, 1});
    sw::check(model.try_end());
    model.step();
    sw::check(save_without_frozen(model, path));
  });
}

TEST_P(SkippingFrozen, ResumesOnTheSameBaseWhateverItsRanksAndType) {
  const Scratch scratch;
  const Values base = random_values(1, kBaseCount, SW_BF16);
  save_one_adapter_step(scratch, base);
  size_t bytes = 0;
  for (const fs::path& file : files_in(scratch)) bytes += fs::file_size(file);
  EXPECT_LT(bytes, kBaseCount / 2);
  sw::check(verify(scratch));
  at_each_stage(2, [&](const Rank& rank, sw_comm* comm, int stage) {
    const Adapted model(rank, comm, stage, base, stage % 2 == 0 ? SW_BF16 : SW_F32);
    sw::check(load(model, scratch));
    EXPECT_TRUE(same(join({model.weights(2), model.tensor(1, "step")}), {0.75, 1.75, 1}));
    EXPECT_TRUE(same(model.weights(0), base));
  });
}

TEST_P(SkippingFrozen, NoticesAnotherBase) {
  const Scratch scratch;
  const Values base = random_values(1, kBaseCount, SW_BF16);
  save_one_adapter_step(scratch, base);
  Values nudged = base;
  nudged.back() = std::nextafter(static_cast<float>(base.back()), 9.0F);
  Values shuffled = base;
  std::swap_ranges(shuffled.begin(), shuffled.begin() + 64, shuffled.begin() + 64);
  run_connected({device(), 2}, [&](const Rank& rank, sw_comm* comm) {
    const auto expect_refused = [&](const Adapted& model) {
      EXPECT_TRUE(fails(load(model, scratch), SW_ERROR_ARGUMENT, {"other frozen weights"}));
      EXPECT_TRUE(same(model.weights(1), {1, 2}));
      sw::check(load(model, scratch, loading(0, 0)));
      EXPECT_TRUE(same(model.weights(1), {0.75, 1.75}));
    };
    expect_refused(Adapted(rank, comm, 3, nudged));
    expect_refused(Adapted(rank, comm, 2, shuffled));
    expect_refused(Adapted(rank, comm, 1, base, SW_F32, "renamed"));
  });
}

TEST_P(SkippingFrozen, TheChecksumIsTheManifestsAndZeroWithoutFrozenWeights) {
  const Scratch scratch;
  const Values base = random_values(2, kBaseCount, SW_F16);
  save_one_adapter_step(scratch / "adapter", base);
  const std::string saved =
      nlohmann::json::parse(contents(scratch / "adapter" / kManifest)).at("frozen_checksum");
  at_each_stage(2, [&](const Rank& rank, sw_comm* comm, int stage) {
    EXPECT_EQ(Adapted(rank, comm, stage, base, SW_F16).checksum(), std::stoull(saved, nullptr, 16));
    SmallModel plain(rank, stage, {{"w", {1}}});
    plain.create(comm);
    uint64_t checksum = 1;
    sw::check(sw_checkpoint_frozen_checksum(plain, &checksum, plain.stream));
    EXPECT_EQ(checksum, 0U);
  });
}

TEST_P(SkippingFrozen, RefusesToSaveNothingOrOnOnlySomeRanks) {
  const Scratch scratch;
  run_connected({device(), 2}, [&](const Rank& rank, sw_comm* comm) {
    SmallModel serving(rank, 3, {{"w", {1}}});
    serving.params[0].role = SW_FROZEN;
    serving.options.inference = 1;
    serving.create(comm);
    EXPECT_TRUE(fails(save_without_frozen(serving, scratch), SW_ERROR_ARGUMENT, {"save nothing"}));
    const Adapted model(rank, comm, 2, {1});
    EXPECT_TRUE(fails(rank.rank == 0 ? save(model, scratch) : save_without_frozen(model, scratch),
                      SW_ERROR_ARGUMENT, {"skip_frozen"}));
  });
  EXPECT_TRUE(files_in(scratch).empty());
}

}  // namespace
}  // namespace shardwise::test
