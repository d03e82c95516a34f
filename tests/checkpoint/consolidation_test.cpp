#include <numeric>

#include "tests/checkpoint/support.hpp"

namespace shardwise::test {
namespace {

TEST(Consolidation, PutsTwelveRanksInOrderAndNamesAFileThatIsWrong) {
  const Scratch scratch;
  const fs::path out = scratch / "out" / "whole.safetensors";
  Values values(12 * 64);
  std::iota(values.begin(), values.end(), 0);
  for (const char* name : {"saved", "other"})
    save_one_step(scratch / name, 12, values, name[0] == 'o' ? 1 : 0);
  const std::vector<fs::path> files = files_in(scratch / "saved");
  for (auto file = files.rbegin(); file != files.rend(); ++file) {  // So it lists them otherwise.
    const std::string bytes = contents(*file);
    fs::remove(*file);
    put(*file, bytes);
  }
  sw::check(consolidate(scratch / "saved", out));
  EXPECT_TRUE(same(TensorFile(out).values("w"), values));

  const fs::path shard = files_in(scratch / "saved")[10];
  const std::string whole = contents(shard);
  std::string flipped = whole;
  ++flipped[TensorFile(shard).start("weights/w")];
  for (const std::string& wrong :
       {whole.substr(0, whole.size() - 4), contents(files_in(scratch / "other")[10]), flipped}) {
    put(shard, wrong);
    EXPECT_TRUE(fails(consolidate(scratch / "saved", out), SW_ERROR_FILE, {shard.filename()}));
  }
  fs::remove(shard);
  EXPECT_TRUE(fails(consolidate(scratch / "saved", out), SW_ERROR_FILE,
                    {shard.filename(), "No such file"}));
  EXPECT_EQ(files_in(scratch / "out"), std::vector{out});
  EXPECT_TRUE(same(TensorFile(out).values("w"), values));

  save_one_step(scratch / "saved", 2, {7, 8});
  EXPECT_EQ(files_in(scratch / "saved").size(), 3);
  sw::check(consolidate(scratch / "saved", out));
  EXPECT_TRUE(same(TensorFile(out).values("w"), {7, 8}));
  for (const fs::path& own : files_in(scratch / "saved")) {
    EXPECT_TRUE(fails(consolidate(scratch / "saved", own), SW_ERROR_ARGUMENT, {"own file"}));
  }
  EXPECT_TRUE(fails(consolidate(scratch / "saved", scratch), SW_ERROR_ARGUMENT, {"is a folder"}));
}

TEST(Consolidation, RefusesToCastAValueToInfinity) {
  const Scratch scratch;
  save_one_step(scratch, 1, {1, -70'000});
  sw_consolidate_options options = SW_CONSOLIDATE_OPTIONS_INIT;
  options.dtype = SW_F16;
  EXPECT_TRUE(
      fails(consolidate(scratch, scratch / "out", options), SW_ERROR_ARGUMENT, {"\"w\"", "70000"}));
}

class MixedModel : public testing::Test {
 protected:
  static constexpr double kMaster = 1 - 0x1p-12;

  void SetUp() override {
    run_connected({SW_DEVICE_HOST, 3}, [&](const Rank& rank, sw_comm* comm) {
      SmallModel model(rank, 3,
                       {{"embedding", Values(150, 1), {50, 3}, SW_BF16},
                        {"frozen", {1, 2, 3}, {}, SW_BF16},
                        {"count", {16777217}, {}, SW_I64},
                        {"head", Values(150), {50, 3}, SW_BF16}},
                       {sgd(1, 0, 0.5)});
      model.params[1].role = SW_FROZEN;
      model.params[2].role = SW_BUFFER;
      model.params[3].tied_to = "embedding";
      model.params[3].data = nullptr;
      model.create(comm);
      model.backward({Values(150, 0x1p-12)});
      model.step();
      sw::check(save(model, saved));
    });
  }

  const Scratch scratch;
  const fs::path saved = scratch / "saved";
  const fs::path out = scratch / "out";
  sw_consolidate_options options = SW_CONSOLIDATE_OPTIONS_INIT;
};

TEST_F(MixedModel, ConsolidatesToMasterWeightsUnderEveryName) {
  sw::check(consolidate(saved, out));
  const TensorFile file(out);
  EXPECT_EQ(file.header_bytes % 8, 0);
  EXPECT_EQ(file.header.size(), 5);
  EXPECT_EQ(file.header["__metadata__"]["format"], "pt");
  EXPECT_EQ(file.header["head"]["shape"].dump(), "[50,3]");
  EXPECT_EQ(file.header["frozen"]["dtype"], "BF16");
  EXPECT_TRUE(same(join({file.values("embedding"), file.values("head")}), Values(300, kMaster)));
  EXPECT_TRUE(same(join({file.values("frozen"), file.values("count")}), {1, 2, 3, 16777217}));
}

TEST_F(MixedModel, ConsolidatesWithACastAndOptimizerState) {
  options.with_optimizer = 1;
  for (const auto& [dtype, name] :
       {std::pair<int, std::string>(SW_F16, "F16"), {SW_OWN_DTYPE, "BF16"}}) {
    options.dtype = dtype;
    sw::check(consolidate(saved, out, options));
    const TensorFile file(out);
    EXPECT_EQ(file.header["head"]["dtype"], name);
    EXPECT_EQ(file.header["frozen"]["dtype"], name);
    EXPECT_TRUE(same(file.values("head"), Values(150, 1)));
    EXPECT_TRUE(same(file.values("moment1/embedding"), Values(150, 0x1p-12)));
    EXPECT_TRUE(same(join({file.values("step/embedding"), file.values("count")}), {1, 16777217}));
  }
}

TEST_F(MixedModel, ConsolidatesToSeveralFilesWithAnIndexAndReportsProgress) {
  std::vector<uint64_t> left;
  options.max_file_bytes = 700;
  options.progress_context = &left;
  options.progress = [](void* all, uint64_t done, uint64_t total) {
    static_cast<std::vector<uint64_t>*>(all)->push_back(total - done);
    return 0;
  };
  sw::check(consolidate(saved, out / "", options));
  EXPECT_EQ(left, (std::vector<uint64_t>{1206, 606, 600, 0}));
  const std::string first = "model-00001-of-00002.safetensors";
  const std::string second = "model-00002-of-00002.safetensors";
  EXPECT_EQ(nlohmann::json::parse(contents(out / "model.safetensors.index.json")),
            (nlohmann::json{
                {"metadata", {{"total_size", 1214}}},
                {"weight_map",
                 {{"embedding", first}, {"frozen", first}, {"count", first}, {"head", second}}}}));
  EXPECT_TRUE(same(TensorFile(out / second).values("head"), Values(150, kMaster)));
  EXPECT_EQ(files_in(out).size(), 3);
  options.max_file_bytes = 10'000;
  sw::check(consolidate(saved, out, options));
  const std::vector<fs::path> fewer = {out / "model-00001-of-00001.safetensors",
                                       out / "model.safetensors.index.json"};
  EXPECT_EQ(files_in(out), fewer);
  options.progress = [](void*, uint64_t, uint64_t) { return 1; };
  EXPECT_TRUE(fails(consolidate(saved, out, options), SW_ERROR_FILE, {"stopped"}));
  EXPECT_EQ(files_in(out), fewer);
  put(out / "model.safetensors", "");
  EXPECT_TRUE(fails(consolidate(saved, out, options), SW_ERROR_ARGUMENT, {"remove it first"}));
}

size_t peak_memory() {
  std::ifstream status("/proc/self/status");
  size_t kibibytes = 0;
  for (std::string word; status >> word && (word != "VmHWM:" || !(status >> kibibytes));) continue;
  return kibibytes << 10;
}

TEST(Consolidation, TakesLittleMemoryForATensorLargerThanItsLimit) {
  const Scratch scratch;
  static constexpr int64_t kCount = 80 << 20;
  run_connected({}, [&](const Rank&, sw_comm* comm) {
    const sw_optimizer plain = sgd(1);
    sw_engine_options options = SW_ENGINE_OPTIONS_INIT;
    options.groups = &plain;
    options.group_count = 1;
    const sw::Engine engine = sw::make_engine(
        comm, {{"w", SW_F32, 1, &kCount, nullptr, 0, 0, nullptr, SW_FROZEN, 0}}, &options);
    sw::check(sw_checkpoint_save(engine.get(), (scratch / "saved").c_str(), nullptr, nullptr));
  });
  run_ranks({SW_DEVICE_HOST, 1}, [&](const Rank&) {
    const size_t before = peak_memory();
    sw_consolidate_options options = SW_CONSOLIDATE_OPTIONS_INIT;
    options.dtype = SW_BF16;
    sw::check(consolidate(scratch / "saved", scratch / "out", options));
    EXPECT_GT(peak_memory(), before);
    EXPECT_LT(peak_memory(), before + (32 << 20));
  });
  EXPECT_GT(fs::file_size(scratch / "out"), 2 * kCount);
}

}  // namespace
}  // namespace shardwise::test
