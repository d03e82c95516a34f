// Element types that are only stored, and checkpoints of many files.
#include <sys/resource.h>

#include <random>

#include "tests/checkpoint/support.hpp"

namespace shardwise::test {
namespace {

using StoredTypes = EngineTest;
RUN_ON_EACH_DEVICE(StoredTypes);

struct Stored {
  sw_dtype dtype;
  // As safetensors names it.
  const char* name;
  size_t bits;
};

const std::vector<Stored> kStored = {{SW_I8, "I8", 8},           {SW_I16, "I16", 16},
                                     {SW_U16, "U16", 16},        {SW_U32, "U32", 32},
                                     {SW_U64, "U64", 64},        {SW_BOOL, "BOOL", 8},
                                     {SW_F8_E4M3, "F8_E4M3", 8}, {SW_F8_E4M3FNUZ, "F8_E4M3FNUZ", 8},
                                     {SW_F8_E5M2, "F8_E5M2", 8}, {SW_F8_E5M2FNUZ, "F8_E5M2FNUZ", 8},
                                     {SW_F8_E8M0, "F8_E8M0", 8}, {SW_F6_E2M3, "F6_E2M3", 6},
                                     {SW_F6_E3M2, "F6_E3M2", 6}, {SW_F4, "F4", 4},
                                     {SW_C64, "C64", 64}};
constexpr std::array<int64_t, 2> kShape = {4, 101};

TEST_P(StoredTypes, KeepTheirTypeAndBitsThroughShardsCheckpointsAndFiles) {
  const Scratch scratch;
  std::mt19937 random(1);
  std::vector<std::string> bits;
  std::vector<sw_param> params;
  for (const Stored& type : kStored) {
    std::string& bytes = bits.emplace_back(kShape[0] * kShape[1] * type.bits / 8, '\0');
    std::ranges::generate(bytes, [&] { return static_cast<char>(random()); });
    params.push_back(
        {type.name, type.dtype, 2, kShape.data(), bytes.data(), 0, 0, nullptr, SW_FROZEN, 0});
  }
  sw_engine_options options = SW_ENGINE_OPTIONS_INIT;
  options.stage = 3;
  run_connected({device(), 3}, [&](const Rank& /*rank*/, sw_comm* comm) {
    const sw::Engine engine = sw::make_engine(comm, params, &options);
    sw::check(sw_checkpoint_save(engine.get(), (scratch / "saved").c_str(), nullptr, nullptr));
  });

  sw::check(consolidate(scratch / "saved", scratch / "whole"));
  const TensorFile file(scratch / "whole");
  for (size_t i = 0; i < kStored.size(); ++i) {
    EXPECT_EQ(file.header[kStored[i].name]["dtype"], kStored[i].name);
    EXPECT_EQ(file.header[kStored[i].name]["shape"], kShape);
    EXPECT_TRUE(file.bytes.substr(file.start(kStored[i].name), bits[i].size()) == bits[i]);
    params[i].data = nullptr;
  }

  for (const char* source : {"saved", "whole"}) {
    run_connected({device(), 2}, [&](const Rank& rank, sw_comm* comm) {
      const sw::Engine engine = sw::make_engine(comm, params, &options);
      sw::check(
          sw_checkpoint_load(engine.get(), (scratch / source).c_str(), nullptr, nullptr, nullptr));
      for (size_t i = 0; i < kStored.size(); ++i) {
        std::string got(bits[i].size(), '\0');
        sw::check(
            sw_engine_get_tensor(engine.get(), i, "weights", got.data(), got.size(), 1, nullptr));
        EXPECT_TRUE(rank.rank == 0 || got == bits[i]) << kStored[i].name;
      }
    });
  }
}

TEST(ManyShards, AreReadWithFewDescriptors) {
  const Scratch scratch;
  const Values values = random_values(1, size_t{40} * 64);
  save_one_step(scratch / "saved", 40, values);
  run_connected({SW_DEVICE_HOST, 1}, [&](const Rank& rank, sw_comm* comm) {
    const rlimit limit = {32, 32};
    ASSERT_EQ(setrlimit(RLIMIT_NOFILE, &limit), 0);
    SmallModel model(rank, 2, {{"w", Values(values.size())}}, {adamw(1, 0)});
    model.create(comm);
    sw::check(load(model, scratch / "saved"));
    EXPECT_TRUE(same(model.weights(0), values));
    EXPECT_EQ(verify(scratch / "saved"), SW_OK);
    EXPECT_EQ(consolidate(scratch / "saved", scratch / "whole"), SW_OK);
  });
}

}  // namespace
}  // namespace shardwise::test
